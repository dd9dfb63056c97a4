"""What a compiled autograd node keeps for its backward, checked and freed as eager's nodes would.

The node stands for many of eager's. A backward for some leaves runs only some of those, so each
check applies to a mask of exits, and counts only if one of them is wanted.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from firstlight import _torch
from firstlight.capture import shapes
from firstlight.capture.assembly import AttachSegment, Pack
from firstlight.capture.subclasses import Wrapper
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT, VIEW
from firstlight.ir.types import concrete
from firstlight.passes.partition import BackwardGraph
from firstlight.runtime.higher_order import with_history
from firstlight.runtime.tangents import Conformer


class Packed:
    """What a saved-tensor hook has made of a tensor. A replay fills it last of all."""

    __slots__ = ("unpack",)
    unpack: Callable[[], torch.Tensor]


def pack(packs: list[Pack], values: list[Any]) -> None:
    """Call the caller's hook as autograd would have."""
    hook, unpack = _torch.saved_tensor_hooks(False)
    tensors = [values[step.source] for step in packs]
    # A hook may ask whether a tensor is a leaf or needs a gradient, to tell weights from the rest.
    inner = [i for i, step in enumerate(packs) if step.requires_grad > tensors[i].requires_grad]
    if inner:
        with torch.enable_grad():
            marked = with_history([tensors[i].detach() for i in inner])
        for i, tensor in zip(inner, marked, strict=True):
            tensors[i] = tensor
    with torch.no_grad():
        for step, tensor in zip(packs, tensors, strict=True):
            values[step.target].unpack = functools.partial(unpack, hook(tensor))


def packing_later(packed: list[Packed]) -> contextlib.AbstractContextManager[Any]:
    """A custom Function made inside this saves ``packed``, which ``pack`` fills in its turn."""
    if not packed:
        return contextlib.nullcontext()
    supply = iter(packed)
    return torch.autograd.graph.saved_tensors_hooks(lambda _: next(supply), lambda x: x.unpack())


class Wanted:
    """Which of a node's exits the running backward wants. The engine is asked about few of them."""

    __slots__ = ("_ctx", "_edges", "_unwanted", "_wanted")

    def __init__(self, ctx: Any) -> None:
        self._ctx, self._edges = ctx, ()
        self._wanted, self._unwanted = -1 if _torch.runs_all_nodes() else 0, 0

    def any_of(self, mask: int) -> bool:
        while not mask & self._wanted:
            unknown = mask & ~self._unwanted
            if not unknown:
                return False
            self._edges = self._edges or self._ctx.next_functions
            number = unknown.bit_length() - 1  # the deepest exit lies behind most nodes
            # The engine runs a node only for some exit, so with one exit there is no need to ask.
            if len(self._edges) == 1 or _torch.is_wanted(self._edges[number][0]):
                self._wanted |= 1 << number
            else:
                self._unwanted |= 1 << number
        return True


class SavePlan:
    """Which of a replay's values a node keeps. The graph's saved inputs come first.

    Where eager saves a tensor itself, its backward sees a later ``tensor.data = ...``, and we keep
    the *original* too. Otherwise we keep an alias, whose layout nobody else can change.
    """

    def __init__(self, step: AttachSegment, backward: BackwardGraph, saved: list[int]) -> None:
        self.recorded = recorded = step.backward
        self.shared = backward.shared
        self.count = len(saved)
        self.packed = step.packed
        self.types = [
            node.tensor for node in backward.graph.inputs[: len(saved) + len(step.packed)]
        ]
        self.positions = list(dict.fromkeys((*saved, *step.watched)))
        index = {position: i for i, position in enumerate(self.positions)}
        self.watched = {index[position]: mask for position, mask in step.watched.items()}
        if backward.is_on_budget:  # any gradient may be computed from any of these
            self.watched |= dict.fromkeys(self.shared.values(), recorded.masks[0])

        viewed = {node.owner for node in recorded.saved if node.op is VIEW} | backward.sources
        self.originals: dict[Node, int] = {}
        self.exposed: list[int] = []  # inputs of the graph that are kept as originals alone
        self.doubled: list[tuple[int, int]] = []  # aliases, each with its original
        for owner, i in self.shared.items():
            if owner not in recorded.saved or saved[i] in step.outputs:
                continue
            if owner in viewed:
                self.originals[owner] = len(self.positions)
                self.doubled.append((i, len(self.positions)))
                self.positions.append(saved[i])
            else:
                self.originals[owner] = i
                self.exposed.append(i)
        # A node that held its own output would never be freed.
        outputs = {
            index[x]: t for x, t in zip(step.outputs, recorded.tangents, strict=True) if x in index
        }
        self.wrappers = [i for i, tree in outputs.items() if type(tree) is Wrapper]
        self.aliased = sorted({*self.shared.values(), *outputs} - {*self.exposed, *self.wrappers})
        self.with_memory = [i for i in self.shared.values() if self.types[i].numel != 0]
        self.conform_exposed = Conformer([self.types[i] for i in self.exposed])
        self.conform_unpacked = Conformer(self.types[self.count :])


class Saved:
    """The tensors of one node of one replay."""

    __slots__ = ("__weakref__", "_freed", "_packed", "_plan", "_sizes", "_versions", "tensors")

    def __init__(self, plan: SavePlan, values: list[Any]) -> None:
        self._plan, self._sizes = plan, values[-1]
        self._freed: set[int] = set()  # the masks of the nodes that an earlier backward has freed
        self._packed = [values[position] for position in plan.packed]
        self.tensors = tensors = [values[position] for position in plan.positions]
        for i in plan.aliased:
            tensors[i] = tensors[i].detach()
        if plan.wrappers:  # only their versions count, so their own Python need not run
            with _torch.DisableDispatch():
                for i in plan.wrappers:
                    tensors[i] = tensors[i].detach()
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return _torch.versions_of([self.tensors[i] for i in self._plan.watched])

    def check(self, ctx: Any, wanted: Wanted) -> None:
        """Raise what eager's nodes would."""
        for mask, failure in self._plan.recorded.failures.items():
            if wanted.any_of(mask):
                raise copy.copy(failure)
        if self._freed and any(map(wanted.any_of, self._freed)):
            ctx.saved_tensors  # noqa: B018  (the engine has marked the node, so torch raises)
        if self.tensors and (versions := self._current_versions()) != self._versions:
            watched = zip(self._plan.watched.items(), versions, self._versions, strict=True)
            for (i, mask), now, then in watched:
                if now != then and wanted.any_of(mask):
                    tensor = self.tensors[i]
                    raise RuntimeError(
                        "one of the variables needed for gradient computation has been modified by "
                        f"an inplace operation: [{tensor.type()} {list(tensor.shape)}] is at "
                        f"version {now}; expected version {then} instead."
                    )

    def free(self, wanted: Wanted) -> bool:
        """After a backward that does not retain the graph. Says whether nothing is left."""
        masks = self._plan.recorded.saving_masks
        self._freed.update(filter(wanted.any_of, masks))
        if len(self._freed) == len(masks):
            self.tensors = self._packed = []
        return len(self._freed) == len(masks)

    def unpack(self, wanted: Wanted) -> list[torch.Tensor]:
        """What the hooks give back. Zeros stand in where no wanted gradient needs a tensor."""
        plan = self._plan
        return [
            self._packed[i].unpack() if wanted.any_of(mask) else self._zeros(plan.count + i)
            for i, mask in enumerate(plan.recorded.unpacking_masks)
        ]

    def graph_inputs(self, unpacked: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """In the layouts that the kernels were built for, or None if some tensor has changed."""
        plan, tensors = self._plan, self.tensors
        inputs = self._saved_values()
        if tensors and plan.exposed:
            exposed = plan.conform_exposed([tensors[i] for i in plan.exposed], self._sizes)
            if exposed is None:
                return None
            for i, tensor in zip(plan.exposed, exposed, strict=True):
                inputs[i] = tensor
        # Sharding frees a weight's memory in place, and need not restore one that eager skips.
        if tensors and not all(tensors[i].untyped_storage().nbytes() for i in plan.with_memory):
            return None
        if tensors and not all(_is_same(tensors[i], tensors[j]) for i, j in plan.doubled):
            return None
        if unpacked:
            conformed = plan.conform_unpacked(unpacked, self._sizes)
            return None if conformed is None else [*inputs, *conformed]
        return inputs

    def _saved_values(self) -> list[torch.Tensor]:
        count = self._plan.count
        return self.tensors[:count] or list(map(self._zeros, range(count)))

    def _zeros(self, i: int) -> torch.Tensor:
        return shapes.zeros(concrete(self._plan.types[i], self._sizes))

    # For eager's own nodes

    def as_saved(self) -> list[torch.Tensor]:
        """The graph's saved inputs, without the originals, from which nothing is computed."""
        inputs = self._saved_values()
        for i in self._plan.exposed:
            inputs[i] = shapes.empty(concrete(self._plan.types[i], self._sizes))
        return inputs

    def originals(self) -> dict[Node, torch.Tensor]:
        return {x: self.tensors[i] for x, i in self._plan.originals.items() if self.tensors}

    def is_only_original(self, owner: Node) -> bool:
        return self._plan.originals.get(owner, self._plan.count) < self._plan.count

    def input_aliases(self) -> Iterator[tuple[Node, torch.Tensor]]:
        for owner, i in self._plan.shared.items() if self.tensors else ():
            if owner.op is INPUT and not self.is_only_original(owner):
                yield owner, self.tensors[i]


def _is_same(alias: torch.Tensor, original: torch.Tensor) -> bool:
    if alias.dtype is not original.dtype or alias.device != original.device:
        return False
    return alias.is_meta or alias.is_set_to(original)
