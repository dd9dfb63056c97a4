"""What to tell the user to do about each cause of running eagerly or of capturing again."""

from __future__ import annotations

import re

_Rules = tuple[tuple[str, str], ...]  # a pattern in the detail, and the advice for it

_OUTSIDE = "outside the compiled function"
_PRINT = f"Print or log {_OUTSIDE}."
_FORMAT = f"Return the tensor, and print or format it {_OUTSIDE}."
ON_TEXT = _PRINT, _FORMAT  # the advice for the causes that may turn a tensor into text
_SPARSE = f"Keep the sparse, nested or quantized tensor {_OUTSIDE}, or make it dense."
_WHOLE_DIMENSION = "Use ops on the whole dimension in place of its parts, or pad to a few sizes."
_NUMBER = (
    "If this number keeps causing captures, let it take only a few values, or do what that line "
    f"does with it {_OUTSIDE} and pass in the result."
)

# A reason code covers several causes. The first pattern that matches wins, and if none does, the
# reason's own advice applies.
_BY_DETAIL: dict[str, _Rules] = {
    "OPAQUE_CALL": (
        (r"^print |^\w*Writer\.write|^\w*IO\w*\.write|^logging", _PRINT),
        (r"manual_seed|\bseed ", f"Set the seed {_OUTSIDE}."),
        (r"^time\.", f"Read the clock {_OUTSIDE}, and pass in the result if it is needed."),
        (
            r"^(\w*Random\w*|Generator|_?random|numpy\.random\S*)\.",
            f"Draw the number with torch, or draw it {_OUTSIDE} and pass it in.",
        ),
        (r"numpy|ndarray|ufunc|_ArrayFunction", "Use torch's ops in place of NumPy's."),
        (r"_sparse|_nested|quantize", _SPARSE),
        (r"__deepcopy__", "Use tensor.detach().clone() in place of copy.deepcopy."),
        (r"^\w*[lL]ock\.", f"Take the lock {_OUTSIDE}."),
        (r"__build_class__", f"Define the class {_OUTSIDE}."),
        (r"torch\.distributed may", "Nothing is needed, unless a functional collective will do."),
        (r"keeps losing this result", "Give the lru_cache a larger maxsize, or remove it."),
        (r"^an import", "Move the import to the top of the module."),
        (r"this warning cannot", f"Issue the warning {_OUTSIDE}."),
        (r" raised", f"Handle the error {_OUTSIDE}, or test for its cause first."),
    ),
    "HIDDEN_CALLBACK": (
        (r"__hash__ or __eq__", "Use a key whose __hash__ and __eq__ only read."),
        (r"^(?!C code calls)", "Keep the subclass's __torch_dispatch__ free of side effects."),
    ),
    "OPAQUE_OBJECT": (
        (r"another thread", "Give each thread its own state, or hold a lock around the call."),
        (r"order of a set", "Use a list or a dict in place of the set."),
        (r"address|used as a key", "Identify the object by a name or a number, not its identity."),
        (r"changes an exception", "Raise a new exception."),
        (r"older than the call", f"Advance the iterator {_OUTSIDE}, and pass in its items."),
        (r"^the call makes", "Use torch's ops in place of NumPy's."),
        (r"C code prints", f"Format the object {_OUTSIDE}."),
        (r"interpreted frame", f"Inspect frames and tracebacks {_OUTSIDE}."),
    ),
    "UNSUPPORTED_CODE": (
        (r"^Logger\.", _PRINT),
        (r"runs its own ops eagerly", "If they matter, move them into a module that it calls."),
    ),
    "ESCAPING_OBJECT": (
        (r"another thread", "Hand the result to the other thread after the call returns."),
        (r"when it is freed", f"Create and drop that object {_OUTSIDE}."),
        (r"weak reference", "Hold an ordinary reference during the call."),
        (r"generator stops inside", "Run the generator to its end, or use a list."),
        (r"^a generator outlives", "Use a list in place of the generator."),
    ),
    "UNSUPPORTED_TENSOR": (
        (r"sparse, nested", _SPARSE),
        (r"lazily conjugated", "Use torch.conj_physical, or resolve_conj() on the argument."),
        (r"torch\.func has wrapped", "Compile the transformed function, not the one inside it."),
        (r"of the class", f"Convert the subclass to a plain tensor {_OUTSIDE}."),
        (r"outside the dispatcher|unknown origin", f"Make that tensor {_OUTSIDE}, and pass it in."),
    ),
    "UNSUPPORTED_OP": (
        (r"size that keeps changing", _WHOLE_DIMENSION),
        (r"higher-order op", "Use torch.where, or plain Python and ops, in its place."),
        (r"^TorchScript", "Call the Python function in place of the scripted one."),
        (r" raised \w+$", "Test for the cause of the error in place of catching it."),
        (
            r"resizes a tensor|layout in place|sizes its argument",
            "Use the form of the op that returns a new tensor.",
        ),
        (r"may have effects|may read what", "Have the custom op use only its arguments."),
        (r"use of Tensor\.data ", "Use copy_() under torch.no_grad() in place of setting .data."),
        (r"reaches outside its tensor", "Call as_strided on a contiguous copy, within its bounds."),
    ),
    "HIDDEN_DATA_READ": (
        (
            r"pack|^torch\.(lstm|gru|rnn_\w+) ",
            "Use padded sequences and a mask in place of packing.",
        ),
        (r"Tensor(Base)?\.(numpy|__array__)", "Use torch's ops in place of NumPy's."),
        (r"backward", f"Call backward {_OUTSIDE}."),
    ),
    "DATA_DEPENDENT": (
        (r"become text", _FORMAT),
        (r"become a list", f"Keep the values in a tensor, or call tolist() {_OUTSIDE}."),
    ),
    "ALIASED_WRITE": (
        (r"overlapping elements", "Clone the expanded tensor before you write to it."),
        (r"reads elements that it writes", "Clone the operand that overlaps the target."),
    ),
    "TORCH_STATE": (
        (r"anomaly detection", "Turn anomaly detection off when you have finished debugging."),
        (r"torch\.func transform", "Compile the transformed function, not the one inside it."),
        (r"dispatch mode", "Leave the dispatch mode, which must see eager's ops, before the call."),
        (r"in and out of inference", "Use torch.no_grad() in place of torch.inference_mode()."),
        (r"the stance", "Warm up on such calls before you set the stance."),
        (r"a state that it has", "Enter and leave the state in the same call, with `with`."),
    ),
    "AUTOGRAD": (
        (r"sparse", f"Use dense gradients (sparse=False), or call that layer {_OUTSIDE}."),
        (r"hook on a leaf", f"Register the hook once, {_OUTSIDE}."),
        (r"checkpoint has a custom", "Pass use_reentrant=False and no context_fn to checkpoint."),
        (r"checkpointed function has", "Move the side effects out of the checkpointed function."),
        (r"saved-tensor hook", "Use memory_budget in place of the saved-tensor hooks."),
        (r"is a view, with gradients", "Change a clone of the input, and return it."),
        (r"changes a view in place", "Have the Function return a new tensor."),
        (r"turns off requires_grad", f"Use detach(), or set requires_grad {_OUTSIDE}."),
        (r"after it has got a hook", "Use an op that is not in place on the hooked tensor."),
        (r"Function has saved it", "Use an op that is not in place on the saved tensor."),
        (r"history from before", f"Detach the inputs, or call backward {_OUTSIDE}."),
        (r"^an? (inner )?backward|runs a backward", f"Call backward {_OUTSIDE}."),
        (r"view.* outlives? the call|two layouts", "Return a clone in place of the view."),
        (r"new leaf outlives", "Return the leaf's gradient, and the leaf detached."),
        (
            r"in the backward|backward fails|memory unseen|derivative|varying number",
            f"Call the op whose backward this is {_OUTSIDE}, or in a disabled function.",
        ),
    ),
    "EAGER_BACKWARD": (
        (
            r"create_graph",
            "Take that gradient inside the compiled function, with autograd.grad.",
        ),
        (r"CheckpointFunction", "Pass use_reentrant=False to checkpoint."),
        (r"custom Function", "Write it with plain ops, whose backward is compiled."),
        (r"anomaly detection", "Turn anomaly detection off when you have finished debugging."),
        (r" is on$", "Call backward outside that mode."),
        (r"batched", "Take batched gradients with torch.func inside the compiled function."),
        (r"not finite", "Return only what the loss uses, or detach the other results."),
        (r"autocast or", "Call backward outside autocast, and return only what the loss uses."),
        (r"has changed$", "Leave what the forward has saved unchanged until its backward."),
    ),
    "TOO_MANY_OPS": (
        (r"too much Python", f"Move the long Python loop {_OUTSIDE}."),
        (r"too deeply", "Compile a function further down, or flatten the nesting."),
    ),
    "TOO_MANY_CAPTURES": (
        (
            r"compiled anew for each call",
            "Compile it once, and reuse the result.",
        ),
        (r"another thread", "Warm up before you start the threads."),
        (r"size that keeps changing", _WHOLE_DIMENSION),
    ),
    "PLATFORM": (
        (r"too little memory", "Free some memory before the second call, which builds kernels."),
        (r"ran out of memory", "Nothing is needed if it was brief: a later call tries again."),
        (r"no native code", "Run where LLVM may load and map executable memory."),
        (r"backend='aten'", "Use the default backend."),
        (r"still being built", "Nothing is needed, or call firstlight.wait() after warming up."),
        (r"not on the CPU", "Use torch.compile's own backends for this device."),
        (
            r"no op of this graph",
            "Nothing is needed: these ops run as they do in eager.",
        ),
    ),
}

# The keys name the members of `Mismatch`. An empty pattern matches every cause.
_BY_MISMATCH: dict[str, _Rules] = {
    "TORCH_STATE": (("", "Nothing is needed: each of torch's modes gets one capture."),),
    "PYTHON_STATE": (
        (r"\.training is ", "Nothing is needed: train() and eval() each get one capture."),
        (
            r"another (str|bytes)$",
            f"If this text keeps changing, use it {_OUTSIDE}, and pass in what follows from it.",
        ),
        (
            r"^len\(|another length$",
            "If this length keeps changing, stack the items in one tensor, or pad.",
        ),
        (r"^the (call has other|number of arg)", "Nothing is needed: each signature is captured."),
        (r"is -?\d[^,]*, was -?\d|another (int|float\d*)$", _NUMBER),
        (
            r"is (True|False|None), was|, was None$",
            "Nothing is needed: each case is captured.",
        ),
        (r"another (tuple|frozenset)$", f"If its items keep changing, use them {_OUTSIDE}."),
        (r"__code__|another (type|code)$", "Define the function or class once, and reuse it."),
        ("", f"If this value keeps changing, use it {_OUTSIDE}."),
    ),
    "TENSOR_TYPE": (
        ("requires_grad", "Nothing is needed: each setting of requires_grad gets one capture."),
        ("", "Convert the tensor, so that calls share a few ranks, layouts and dtypes."),
    ),
    "TENSOR_SIZE": (
        ("", "Nothing is needed unless dynamic=False: a changed size becomes a symbol."),
    ),
    "SIZE_CONDITION": (
        ("strides", "If this recurs, call contiguous() on the argument first."),
        ("", "If this recurs, keep that line from looping over or reading the size."),
    ),
    "TENSOR_VALUES": (("", "Use torch.where in place of a branch on a tensor's values."),),
}


def for_refusal(reason: str, detail: str) -> str | None:
    return _first_match(_BY_DETAIL.get(reason, ()), detail)


def for_recapture(mismatch: str, cause: str, keeps_happening: bool = False) -> str:
    if keeps_happening and mismatch == "TENSOR_SIZE":
        return "Leave dynamic at None, or pad the tensor to a few sizes."
    found = _first_match(_BY_MISMATCH[mismatch], cause) or ""
    if keeps_happening and found.startswith("Nothing"):
        return "Compile a function for each kind of call, or raise recompile_limit."
    if not keeps_happening and found is _NUMBER:
        return f"Usually nothing: a changed number becomes a variable of the graph. {found}"
    return found


def _first_match(rules: _Rules, text: str) -> str | None:
    return next((advice for pattern, advice in rules if re.search(pattern, text)), None)
