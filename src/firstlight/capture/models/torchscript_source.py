"""Translates a TorchScript graph into an equivalent Python function.

The graph is used even if the Python original is available, because the two can differ: a script
binds its callees when it is compiled, converts its arguments, and has different arithmetic.
"""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firstlight import _torch
from firstlight.ir.loops import COMPARISONS
from firstlight.pysource import FunctionWriter

# These are templates for ops that bypass the dispatcher, keyed by "name" or "name.overload".
_PYTHON = {
    **{f"aten::{x}": f"{{0}}.{x}()" for x in ("dim", "numel", "is_floating_point", "is_complex")},
    **{
        f"aten::{x}": f"{{0}}.{x}({{1}})" for x in ("type_as", "expand_as", "view_as", "reshape_as")
    },
    **{
        f"prim::{x}": f"{{0}}.{x}" for x in ("device", "requires_grad", "data", "is_cuda", "is_cpu")
    },
    **dict.fromkeys(("aten::size.", "prim::shape"), "[*{0}.shape]"),
    **dict.fromkeys(("aten::Int.Tensor", "aten::IntImplicit"), "int({0})"),
    **dict.fromkeys(("aten::Float.Tensor", "aten::FloatImplicit", "aten::Float.int"), "float({0})"),
    **dict.fromkeys(("aten::item", "aten::ScalarImplicit"), "{0}.item()"),
    **dict.fromkeys(("aten::__getitem__.t", "aten::__getitem__.Dict_str"), "{0}[{1}]"),
    **dict.fromkeys(("aten::__getitem__.Dict_int", "prim::TupleIndex"), "{0}[{1}]"),
    **dict.fromkeys(("prim::unchecked_cast", "prim::unchecked_unwrap_optional"), "{0}"),
    **{
        f"aten::{name}.{kind}": f"{{0}} {symbol} {{1}}"
        for name, symbol in zip(
            ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"),
            ("+", "-", "*", "==", "!=", "<", "<=", ">", ">="),
            strict=True,
        )
        for kind in ("int", "float")
    },
    "aten::floordiv.int": "{0} // {1}",
    "aten::mul.Scalar": "{0}.mul({1})",
    "aten::add.Scalar": "{0}.add({1}, alpha={2})",
    "aten::size.int": "{0}.size({1})",
    "aten::stride.int": "{0}.stride({1})",
    "aten::is_contiguous.": "{0}.is_contiguous()",
    "aten::is_grad_enabled": "torch.is_grad_enabled()",
    "aten::Bool.Tensor": "bool({0})",
    "aten::len": "len({0})",
    "aten::list.t": "[*{0}]",
    "aten::add.t": "{0} + {1}",
    "aten::slice.t": "{0}[{1}:{2}:{3}]",
    "aten::append.t": "{0}.append({1}) or {0}",
    "aten::_set_item": "{0}.__setitem__({1}, {2}) or {0}",
    "aten::__is__": "{0} is {1}",
    "aten::__isnot__": "{0} is not {1}",
    "aten::__not__": "not {0}",
    "aten::warn": "warnings.warn({0})",
    "prim::dtype": "dtype_codes[{0}.dtype]",
    "prim::NumToTensor": "number_tensor({0})",
    "prim::Uninitialized": "None",
}
_TAKE_NUMBERS = {f"aten::{x}" for x in ("add", "sub", "mul", "div", "true_divide", "floor_divide")}
_ON_INTEGERS = {
    **dict.fromkeys(("prim::NumToTensor", "aten::Int"), "{0}"),
    "aten::add": "{0} + {1} * {2}",
    "aten::sub": "{0} - {1} * {2}",
    "aten::mul": "{0} * {1}",
    "aten::floor_divide": "{0} // {1}",
}
_CHANGE_LISTS = {"aten::append", "aten::_set_item"}


class UntranslatableError(Exception):
    """The message names the unsupported feature."""


class IntComparison(NamedTuple):
    """A comparison of an int argument with a constant, which can be decided before translating."""

    value: int  # This is the unique number of the result in the graph.
    test: Callable[[Any, Any], bool]
    position: int
    constant: Any


def comparisons_in(script: Any, graph: Any) -> list[IntComparison]:
    found, is_method = [], isinstance(script, _torch.ScriptMethod)
    for position, parameter in enumerate(list(graph.inputs())[is_method:]):
        for use in parameter.uses() if parameter.type().kind() == "IntType" else ():
            name = use.user.kind().removeprefix("aten::")
            if name in COMPARISONS and use.offset == 0:
                constant, value = use.user.inputsAt(1).toIValue(), use.user.output().unique()
                if type(constant) is int:
                    found.append(IntComparison(value, getattr(operator, name), position, constant))
    return found


def translate(script: Any, graph: Any, outcomes: dict[int, bool]) -> Any:
    """Return a function that takes the script's arguments, except ``self``, by position.

    Branches that the outcomes of the comparisons rule out are omitted. They can be most of a graph.
    """
    writer = FunctionWriter(
        torch=torch,
        warnings=warnings,
        as_torch_raises=_as_torch_raises,
        number_tensor=_number_tensor,
        dtype_codes=_dtype_codes(),
        read=_torch.script_readers[0],
    )
    translator, inputs = _Translator(writer.bind, outcomes), list(graph.inputs())
    if isinstance(script, _torch.ScriptMethod):
        translator.name_module(inputs.pop(0), script.owner)
    parameters = list(map(translator.define, inputs))
    with writer.block("try:"):
        writer.add(*translator.body(graph))
    with writer.block("except Exception as error:"):
        writer.add("raise as_torch_raises(error) from None")
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns about `is` with a literal.
            return writer.source("script", parameters).build(f"<TorchScript {script.name}>")
    except SyntaxError as error:
        raise UntranslatableError("blocks that nest too deeply") from error


def _as_torch_raises(error: Exception) -> Exception:
    if isinstance(error, (RuntimeError, torch.jit.Error)):
        return error
    return RuntimeError(f"An operation failed in TorchScript: {error}")


def _number_tensor(number: Any) -> torch.Tensor:
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}[type(number)]
    return torch.full((), number, dtype=dtype, device="cpu")


@functools.cache
def _dtype_codes() -> dict[torch.dtype, int]:
    return {_torch.dtype_of_code(code): code for code in (*range(8), 9, 10, 11, 15)}


def _inputs(node: Any) -> list[Any]:
    """Indexing is faster than torch's iterators, each of which ends in a C++ exception."""
    return [node.inputsAt(i) for i in range(node.inputsSize())]


def _outputs(node: Any) -> list[Any]:
    return [node.outputsAt(i) for i in range(node.outputsSize())]


class _Translator:
    def __init__(self, bind: Callable[[Any], str], outcomes: dict[int, bool]) -> None:
        self._bind = bind
        self._outcomes = outcomes
        self._texts: dict[int, str] = {}  # This maps a value's number to its Python expression.
        # A trace holds sizes and constants as tensors. Here they stay numbers where possible.
        self._numbers: dict[int, type] = {}
        self._modules: dict[int, Any] = {}
        self._templates: dict[str, str] = {}
        self._last_use: dict[str, int] = {}  # This is the last top-level node to read a variable.
        self._position = 0
        self._reads_lists = self._changes_lists = False

    def name_module(self, value: Any, module: Any) -> None:
        self._modules[value.unique()] = module
        self._texts[value.unique()] = self._bind(module)

    def define(self, value: Any) -> str:
        name = self._texts[value.unique()] = f"v{value.unique()}"
        return name

    def body(self, graph: Any) -> list[str]:
        """Variables are deleted after their last use, so tensors are freed as in TorchScript."""
        statements, assigned = [], set()
        for self._position, node in enumerate(graph.nodes()):
            statements.append(self._statement(node))
            if statements[-1]:
                assigned.update([self._texts[value.unique()] for value in _outputs(node)])
        self._position = len(statements)
        statements.append([f"return {self._listed(graph.outputs()) or None}"])
        if self._reads_lists and self._changes_lists:
            raise UntranslatableError("a list attribute that it may change")
        for name, position in self._last_use.items():
            if name in assigned and position < self._position:
                statements[position].append(f"del {name}")
        return [line for statement in statements for line in statement]

    def _use(self, value: Any, takes_numbers: bool = False) -> str:
        text = self._texts[value.unique()]
        self._last_use[text] = self._position
        is_number = value.unique() in self._numbers
        return f"number_tensor({text})" if is_number and not takes_numbers else text

    def _listed(self, values: Any) -> str:
        return ", ".join(map(self._use, values))

    def _statement(self, node: Any) -> list[str]:
        kind = node.kind()
        if kind == "prim::Constant":
            self._texts[node.output().unique()] = self._constant(node.output())
            return []
        targets = [self.define(value) for value in _outputs(node)]
        if kind == "prim::If" and (known := self._outcomes.get(node.input().unique())) is not None:
            return [line[1:] for line in self._block(list(node.blocks())[not known], targets)]
        if kind == "prim::If":
            first, second = (self._block(block, targets) for block in node.blocks())
            return [f"if {self._listed(_inputs(node))}:", *first, "else:", *second]
        if kind == "prim::Loop":
            return self._loop(node, targets)
        if kind == "prim::RaiseException":
            return [f"raise torch.jit.Error({self._use(node.inputsAt(0))})"]
        if kind in ("prim::TupleUnpack", "prim::ListUnpack"):
            return [f"[{', '.join(targets)}] = {self._listed(_inputs(node))}"]
        assignment = f"{', '.join(targets)} = " if targets else ""
        return [assignment + self._expression(kind, node)]

    def _block(self, block: Any, targets: list[str]) -> list[str]:
        lines = [line for node in block.nodes() for line in self._statement(node)]
        results = self._listed(block.outputs())
        lines.append(f"{', '.join(targets)} = {results}" if targets else "pass")
        return [f" {line}" for line in lines]

    def _loop(self, node: Any, targets: list[str]) -> list[str]:
        (block,) = node.blocks()
        limit, *initial = _inputs(node)
        index, *carried = map(self.define, block.inputs())
        state = [f"go_{index}", *carried]
        return [
            f"{', '.join(state)} = {self._listed(initial)}",
            f"for {index} in range({self._use(limit)}):",
            f" if not {state[0]}: break",
            *self._block(block, state),
            *[f"{target} = {source}" for target, source in zip(targets, carried, strict=True)],
        ]

    def _constant(self, value: Any) -> str:
        if value.type().kind() == "FunctionType":
            return "None"  # Calls of the function have been inlined.
        content = value.toIValue()
        if value.type().kind() == "TensorType" and isinstance(content, (int, float)):
            self._numbers[value.unique()] = type(content)
        return self._literal(content)

    def _literal(self, value: Any) -> str:
        kind = type(value)
        if kind in (int, bool, str, type(None)) or (kind is float and math.isfinite(value)):
            return f"({value!r})"
        if kind is list or kind is tuple:
            parts = "".join([f"{self._literal(part)}, " for part in value])
            return f"[{parts}]" if kind is list else f"({parts})"
        if not isinstance(value, (float, complex, torch.device, torch.Tensor)):
            raise UntranslatableError(f"a constant {kind.__name__}")
        return self._bind(value)

    def _expression(self, kind: str, node: Any) -> str:
        inputs = _inputs(node)
        if kind in _ON_INTEGERS and (text := self._on_integers(kind, node, inputs)) is not None:
            return text
        takes_numbers = kind.removesuffix("_") in _TAKE_NUMBERS
        operands = [self._use(value, takes_numbers and i > 0) for i, value in enumerate(inputs)]
        if kind == "prim::ListConstruct":
            return f"[{', '.join(operands)}]"
        if kind == "prim::TupleConstruct" and node.output().type().annotation_str[:6] == "Tuple[":
            return f"({''.join([f'{operand}, ' for operand in operands])})"
        if kind == "prim::DictConstruct":
            pairs = zip(operands[::2], operands[1::2], strict=True)
            return f"{{{', '.join([f'{key}: {value}' for key, value in pairs])}}}"
        if kind == "prim::GetAttr":
            self._note_attribute(node)
            return f"read({operands[0]}, {node.s('name')!r})"
        self._changes_lists |= kind in _CHANGE_LISTS
        if kind in _PYTHON:
            return _PYTHON[kind].format(*operands)
        key = node.schema()
        if key == "(no schema)":
            raise UntranslatableError(kind)
        if key not in self._templates:
            self._templates[key] = self._template(kind, _torch.parse_schema(key))
        return self._templates[key].format(*operands, every=", ".join(operands))

    def _on_integers(self, kind: str, node: Any, inputs: list[Any]) -> str | None:
        is_made = kind == "prim::NumToTensor" and inputs[0].type().kind() == "IntType"
        if not is_made and any(self._numbers.get(x.unique()) is not int for x in inputs[:2]):
            return None
        if len(inputs) > 2 and inputs[2].type().kind() != "IntType":
            return None
        if kind != "aten::Int":
            self._numbers[node.output().unique()] = int
        return _ON_INTEGERS[kind].format(*[self._use(x, takes_numbers=True) for x in inputs])

    def _note_attribute(self, node: Any) -> None:
        owner = self._modules.get(node.input().unique())
        value = None if owner is None else owner.getattr(node.s("name"))
        is_module = isinstance(value, _torch.ScriptObject)
        if owner is None or (node.output().type().kind() == "ClassType" and not is_module):
            raise UntranslatableError("an instance of a script class")
        if is_module:
            self._modules[node.output().unique()] = value
        self._reads_lists |= isinstance(value, (list, dict))

    def _template(self, kind: str, schema: Any) -> str:
        if (template := _PYTHON.get(f"{kind}.{schema.overload_name}")) is not None:
            return template
        namespace, name = kind.split("::")
        try:
            packet = getattr(getattr(torch.ops, namespace), name)
            overload = getattr(packet, schema.overload_name or "default")
        except AttributeError as error:
            raise UntranslatableError(kind) from error
        is_function = schema.arguments and schema.returns and not schema.is_mutable
        if not is_function and not _torch.is_dispatched(overload.name()):
            raise UntranslatableError(kind)
        arguments = [
            f"{x.name}={{{i}}}" if x.kwarg_only else f"{{{i}}}"
            for i, x in enumerate(schema.arguments)
        ]
        listed = "{every}" if "..." in str(schema) else ", ".join(arguments)
        return f"{self._bind(overload)}({listed})"
