"""Writes seeded random programs as source text, and makes their inputs.

A *whole* program keeps to small whole numbers, so that no rounding flips a decision, and mixes
dtypes. A *smooth* one makes no decision, and runs in float64.
"""

import random
from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 9, 16, 17, 33)
FLOATS = ("f32", "f32", "f32", "f32", "f64", "bf16", "f16")
DTYPES = {"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16, "f16": torch.float16}
DTYPES |= {"i64": torch.int64, "i32": torch.int32, "b8": torch.bool}
MAX_ELEMENTS = 20_000

# x and y are earlier values, d and e dimensions of x, k a small number, t a dtype, b a flag.
VIEWS = """
{x}.transpose({d}, {e})
{x}.movedim({d}, {e})
{x}.unsqueeze({d})
{x}.squeeze({d})
{x}.select({d}, -1)
{x}.narrow({d}, 1, {x}.shape[{d}] - 1)
{x}[..., ::{k}]
{x}[1:]
{x}.flatten({d})
{x}.unflatten({d}, (2, -1))
{x}.reshape(-1, {x}.shape[{d}])
{x}.expand({k}, *{x}.shape)
{x}.expand_as({y})
{x}.unfold({d}, 2, {k})
{x}.diagonal(0, {d}, {e})
{x}.chunk(2, {d})[-1]
{x}.contiguous()
{x}.detach()
"""
WRITES = """
{x}.copy_({y}.clone())
{x}.copy_({y})
{x}.neg_()
{x}.mul_(-1)
{x}.select({d}, 0).zero_()
{x}[..., ::2].fill_({k})
{x}[-1:].copy_({x}[:1].clone())
{x}.masked_fill_({mask}, {k})
{x}.index_fill_({d}, torch.tensor([0]), 1)
{x}.tril_()
"""
MOVES = """
{x}.clone()
{x}.flip({d})
{x}.roll({k}, {d})
{x}.repeat_interleave(2, {d})
{x}.triu({k} - 2)
torch.cat([{x}, {y}], {d})
torch.stack([{x}, {y}, {x}], {d})
F.pad({x}, ({k}, -1), value=1)
{x}.index_select({d}, torch.arange({k} + 1) * 3 % {x}.shape[{d}])
{x}[torch.arange({k} + 2) % len({x})]
{x}.select_scatter({y}.select({d}, 0), {d}, -1)
torch.where({mask}, {x}, {y})
"""
WHOLE = """
({x} + {y}).clamp(-3, 3)
({x} - {y} * {k}).clamp(-3, 3)
({x} * {y}).clamp(-3, 3)
({x} * 1.0 + {k}).clamp(-3, 3)
{x}.add_({y}).clamp_(-3, 3)
{x}.mul_({y}.clone()).clamp_(-3, 3)
{x}.relu_()
{x}.relu()
-{x}.abs()
{x}.to({t})
{x}.to({t})
{x} <= {y}
torch.maximum({x}, {y})
torch.where({x} > {y}, {x}, {y})
{x}.sum({d}, {b}, dtype=f32).clamp(-3, 3)
{x}.sum(({d}, {e}), {b}, dtype=f64).clamp(-3, 3)
{x}.sum(dtype=f32).clamp(-3, 3)
{x}.max({d}, {b}).values
{x}.to(f64).amin({d}, {b})
{x}.argmax({d}, {b}).clamp(max=3)
{x}.any({d})
{x}.to(f32).cumsum({d}).clamp(-3, 3)
{x}.sort(dim={d}, stable=True).values
{x}.gather({d}, {y}.long().abs() % {x}.shape[{d}])
{x}.scatter_add({d}, {y}.long().abs() % {x}.shape[{d}], {x}).clamp(-3, 3)
({x}.to(f32) @ {y}.to(f32).mT).clamp(-3, 3)
F.dropout({x}, 0.5).clamp(-3, 3)
F.max_pool1d({x}, 2)
"""
SMOOTH = """
{x} + {y}
{x} - {y} * 0.{k}
({x} * {y}).tanh()
{x} / ({y}.square() + {k})
{x}.add_({y}.clone(), alpha=0.{k})
{x}.mul_({y}.cos())
{x}.sigmoid_()
{x}.sin()
{x}.erf()
F.gelu({x})
F.silu({x})
F.softplus({x})
({x}.square() + 1).rsqrt()
({x}.square() + 1).log()
(-{x}.square()).exp()
torch.lerp({x}, {y}, 0.{k})
{x}.mean({d}, {b})
{x}.sum(({d}, {e}), {b}).atan()
{x}.var({d}, correction=0, keepdim={b})
{x}.logsumexp({d}, {b})
{x}.softmax({d})
{x}.log_softmax({d})
{x}.cumsum({d}).atan()
F.layer_norm({x}, {x}.shape[-1:], eps=0.1)
F.rms_norm({x}, {x}.shape[-1:], eps=0.1)
F.group_norm({x}, 1, eps=0.1)
F.batch_norm({x}, None, None, training=True, eps=0.1)
F.mse_loss({x}, {y}.expand_as({x}))
F.avg_pool1d({x}, 2)
F.conv1d({x}, {y}[..., :2]).atan()
F.dropout({x}, 0.{k})
F.scaled_dot_product_attention({x}, {y}, {y}, is_causal={b})
({x} @ {y}.mT).atan()
"""
# Graphs are cut into blocks at these. w is the type that the program multiplies in.
PRODUCTS = """
{x}.to({w}) @ torch.ones({x}.shape[-1], {x}.shape[-1], dtype={w}).tril()
{x}.to({w}) @ {y}.to({w}).flatten(0, -2).mT
F.linear({x}.to({w}), {y}.to({w}).flatten(0, -2), {y}.to({w})[..., 0].flatten())
"""
# These raise no version counter, so a backward reads what they wrote.
DATA_WRITES = """
({x}.data.neg_(), {x})[1]
({x}.data[..., ::2].fill_({k}), {x})[1]
({x}.data.clamp_(-1, 1), {x})[1]
{x}.data.copy_({y}.detach().clone())
{x}.data
"""
# The lengths differ from call to call.
PACKED = """
unpack(pack({x}, lengths, {b}), {b}, total_length={x}.shape[int({b})])[0]
unpack(pack({x}, lengths, {b}), padding_value={k}.0)[0]
pack({x}, lengths, {b}).data
pack({x}, lengths.clamp(max=1), {b}).data
recur(pack({x}, lengths, {b}))
"""
# s is a float that differs from call to call. In a whole program it is whole.
NUMBERS = """
{x} * s
{x} * (s - 1) + s
{x} / (s * 0 + 1)
s - {x}
{x}.add({x}, alpha=s)
{x}.addcmul({x}, {x}.sign(), value=s)
{x}.masked_fill({mask}, s)
{x}.lerp({x} * 2, s)
{x} * torch.full_like({x}, s)
{x} * (len({x}) % 3 * 1.0)
{x} * ({x}.shape[-1] / {x}.shape[-1])
"""
_MASK = "(torch.arange({x}.shape[-1]) % 3 == 1)"


@dataclass
class Input:
    axes: list  # for each dimension, which of the program's sizes it has, or None for 1
    order: list  # of the dimensions in memory
    gap: int
    dtype: str
    role: str  # "leaf", "inner" (it has a history, and may be written) or "data"


class Program:
    def __init__(self, seed, kind="plain"):
        self._rng = rng = random.Random(seed)
        self._kind = kind
        self.draws = kind != "threads"  # whether a seed decides its random numbers
        self.is_smooth = rng.random() < 0.4
        self.sizes = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))] + [rng.choice(SIZES[:7])]
        del self.sizes[rng.randint(1, len(self.sizes)) :]
        self.inputs = [self._input() for _ in range(3)]
        self.sharing = rng.choice([None, None, None, "same", "view"])
        self.source = self._write(rng.choice((4, 8, 12, 16, 30)))

    def _input(self):
        rng, rank = self._rng, len(self.sizes)
        axes = [rng.choice((axis, axis, axis, None)) for axis in range(rank)]
        axes = axes[rng.choice((0, 0, 0, 1)) :]
        order = list(range(len(axes)))
        if rng.random() < 0.4:
            rng.shuffle(order)
        dtype = "f64" if self.is_smooth else rng.choice((*FLOATS, *DTYPES))
        role = rng.choice(("leaf", "leaf", "inner", "data")) if dtype in FLOATS else "data"
        return Input(axes, order, rng.choice((1, 1, 1, 2)), dtype, role)

    def _write(self, length):
        """Each line is tried as it is written, and kept if eager accepts it."""
        rng = self._rng
        arithmetic = SMOOTH if self.is_smooth else WHOLE
        kinds = [text.strip().splitlines() for text in (VIEWS, WRITES, MOVES, arithmetic)]
        bounded = "({}).atan()" if self.is_smooth else "({}).clamp(-3, 3)"
        kinds.append(list(map(bounded.format, PRODUCTS.strip().splitlines())))
        weights = (3, 1, 2, 5, rng.choice((0, 0, 5)))
        kinds.append(self._of_its_kind(kinds, bounded))
        weights += (4 if kinds[-1] else 0,)
        scope = namespace() | dict(zip(("s", "lengths"), self.extras(0), strict=True))
        values = self.arguments(0, self.sizes, self.sharing)[0]
        scope |= {f"v{i}": value for i, value in enumerate(values)}
        lines = []
        while len(lines) < length:
            count = len(values)
            x = max(rng.randrange(count), rng.randrange(count))
            d, e = (rng.randrange(max(values[x].dim(), 1)) for _ in range(2))
            template = rng.choice(rng.choices(kinds, weights)[0]).replace("{mask}", _MASK)
            text = template.format(
                x=f"v{x}",
                y=f"v{rng.randrange(count)}",
                d=d,
                e=e,
                k=rng.randint(1, 3),
                t=rng.choice(list(DTYPES)),
                w="f64" if self.is_smooth else "f32",
                b=rng.random() < 0.5,
            )
            if "dropout" in text and not self.draws:
                continue
            if "_(" in text and _overlaps_itself(values[x]):
                continue  # eager's result would depend on the order of its writes
            try:
                value = eval(text, scope)
            except (RuntimeError, ValueError, IndexError, TypeError):
                continue
            if 0 < value.numel() <= MAX_ELEMENTS and value.dim() <= 5:
                lines.append(f"v{count} = {text}")
                values.append(scope.setdefault(f"v{count}", value))
        shown = sorted({len(values) - 1, *rng.sample(range(len(values)), rng.randint(0, 3))})
        lines.append(f"return [{', '.join(f'v{i}' for i in shown)}]")
        return "\n    ".join(["def program(v0, v1, v2, s, lengths):", *lines])

    def _of_its_kind(self, kinds, bounded):
        rng = self._rng
        if self._kind == "data":
            return DATA_WRITES.strip().splitlines()
        if self._kind == "packed":
            return [x for x in PACKED.strip().splitlines() if self.is_smooth or "recur" not in x]
        if self._kind != "checkpoints":
            return []
        numbers = list(map(bounded.format, NUMBERS.strip().splitlines()))
        steps = [x for x in (*kinds[2], *kinds[3]) if "_(" not in x]
        templates = []
        for _ in range(20):
            inner, outer = rng.sample([rng.choice(numbers), rng.choice(steps)], 2)
            body = f"(lambda a: {outer})({inner})".replace("{mask}", _MASK)
            body = body.replace("{x}", "a").replace("{y}", "b")
            operands = "{x}.clone(), {y}.clone(), use_reentrant={b}"
            templates.append(f"checkpoint(lambda a, b: {body}, {operands})")
        return templates + numbers[:5]

    def extras(self, seed):
        """The number and the lengths of one call."""
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        number = rng.uniform(-2, 2) if self.is_smooth else float(rng.randint(-3, 3))
        return number, torch.randint(1, 6, (64,), generator=generator)

    def meddle(self, tensors, rng):
        """What the caller does to a call's arguments and results before the backward."""
        for tensor in tensors if self._kind == "data" else ():
            way = rng.randrange(8)
            if not tensor.is_floating_point() or _overlaps_itself(tensor):
                continue
            if way == 0:
                tensor.data.neg_()
            elif way == 1:
                tensor.data.clamp_(-1, 1)
            elif way == 2 and tensor._base is None and tensor.is_leaf:  # a spoiled view cannot say
                tensor.data = -tensor.data

    def function(self, is_wide=False):
        scope = namespace(is_wide)
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, seed, sizes, sharing, is_wide=False):
        """The three inputs, and the leaves behind them."""
        generator = torch.Generator().manual_seed(seed)
        arguments, leaves = [], []
        for spec in self.inputs:
            shape = [1 if axis is None else sizes[axis] for axis in spec.axes]
            stored = [*[shape[dim] for dim in spec.order], spec.gap]
            tensor = self.values(stored, namespace(is_wide)[spec.dtype], generator)
            if spec.role == "inner":
                leaves.append(tensor.requires_grad_())
                tensor = tensor.clone()
            if spec.gap == 1 and spec.order == sorted(spec.order):
                tensor = tensor[..., 0].clone()
            else:
                tensor = tensor[..., -1].permute([spec.order.index(d) for d in range(len(shape))])
            if spec.role == "leaf":
                leaves.append(tensor := tensor.detach().requires_grad_())
            arguments.append(tensor)
        if sharing is not None:
            arguments[1] = arguments[0] if sharing == "same" else arguments[0][...]
        return arguments, leaves

    def values(self, shape, dtype, generator):
        if self.is_smooth:
            return torch.randn(shape, generator=generator, dtype=dtype)
        return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def namespace(is_wide=False):
    """With `is_wide`, every float is a float64."""
    wide = dict.fromkeys(FLOATS, torch.float64) if is_wide else {}
    names = {"torch": torch, "F": functional, "checkpoint": checkpoint}
    names |= {"pack": _pack, "unpack": rnn.pad_packed_sequence, "recur": _recur}
    return names | DTYPES | wide


def _pack(tensor, lengths, batch_first):
    steps, batch = tensor.shape[:2][:: -1 if batch_first else 1]
    lengths = lengths[:batch].clamp(max=steps)
    if len(lengths) < batch:
        raise ValueError("the batch is larger than its lengths")
    return rnn.pack_padded_sequence(tensor, lengths, batch_first, enforce_sorted=False)


def _recur(packed):
    """The last state of an RNN whose weights are the first step's features."""
    _, width = packed.data.shape
    weights = [packed.data[:1].expand(2, width).sin(), packed.data[0, 0].cos().expand(2, 2)]
    state = packed.data.new_zeros(1, int(packed.batch_sizes[0]), 2)
    options = False, 1, 0.0, True, False  # no biases, one layer, no dropout, one direction
    return torch.rnn_tanh(packed.data, packed.batch_sizes, state, weights, *options)[1]


def _overlaps_itself(tensor):
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
