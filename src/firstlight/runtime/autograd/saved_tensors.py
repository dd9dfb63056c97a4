"""What a compiled autograd node keeps for its backward, checked and freed as eager's nodes would.

The node replaces many of eager's, and a backward for some leaves runs only some of those. So each
check has a bit mask of exits (the node's outgoing edges), and applies if one of them is wanted.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from firstlight import _torch
from firstlight.eager import shape_only
from firstlight.eager.history import with_history
from firstlight.ir.graph import Node
from firstlight.ir.op import INPUT, VIEW
from firstlight.ir.types import concrete
from firstlight.program.backward import BackwardGraph
from firstlight.program.outputs import AttachSegment, PackSaved
from firstlight.program.subclasses import Wrapper
from firstlight.program.tensor_guards import Edge
from firstlight.runtime.autograd.tangents import Conformer

_storage_of, _bytes_in = torch.Tensor.untyped_storage, torch.UntypedStorage.nbytes


class HookResult:
    """Holds the result of a pack hook, which a replay calls after everything else."""

    __slots__ = ("unpack",)
    unpack: Callable[[], torch.Tensor]


def pack(packs: list[PackSaved], values: list[Any]) -> None:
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


def packing_later(packed: list[HookResult]) -> contextlib.AbstractContextManager[Any]:
    """Make a custom Function save ``packed`` instead of its tensors. ``pack`` fills them later."""
    if not packed:
        return contextlib.nullcontext()
    supply = iter(packed)
    return torch.autograd.graph.saved_tensors_hooks(lambda _: next(supply), lambda x: x.unpack())


class Wanted:
    """Which of a node's exits the running backward wants. Asking is slow, so it is done lazily."""

    __slots__ = ("_exits", "_unwanted", "_wanted")

    def __init__(self, exits: Sequence[Edge]) -> None:
        self._exits = exits
        # The engine runs a node only if some exit is wanted.
        self._wanted = -1 if len(exits) == 1 or _torch.runs_all_nodes() else 0
        self._unwanted = 0

    def all_of(self, masks: Collection[int]) -> bool:
        """Whether some exit of each mask is wanted."""
        return self._wanted == -1 or all(mask & self._wanted or self.any_of(mask) for mask in masks)

    def any_of(self, mask: int) -> bool:
        while not mask & self._wanted:
            unknown = mask & ~self._unwanted
            if not unknown:
                return False
            number = unknown.bit_length() - 1  # the deepest exit is in the most masks
            if _torch.is_wanted(self._exits[number][0]):
                self._wanted |= 1 << number
            else:
                self._unwanted |= 1 << number
        return True


class SavePlan:
    """Which of a replay's values a node keeps, by their positions.

    Where eager saves a tensor itself, its backward sees a later ``tensor.data = ...``, and we keep
    the *original* too. Otherwise we keep an alias, whose layout nobody else can change.
    """

    def __init__(self, step: AttachSegment, backward: BackwardGraph, saved: list[int]) -> None:
        self.recorded = recorded = step.backward
        self.saved, self.packed = saved, step.packed  # the graph's first inputs
        self.shared, self.saved_views = backward.shared, step.saved_views
        inputs = backward.graph.inputs[: len(saved) + len(step.packed)]
        self.types = [node.tensor for node in inputs]

        self.watched = dict(step.watched)
        if backward.is_on_budget:  # any gradient may be computed from any of these
            self.watched |= {saved[i]: recorded.masks[0] for i in self.shared.values()}
        # A node that held its own output would never be freed, so that is detached.
        outputs = dict(zip(step.outputs, recorded.tangents, strict=True))
        self.own = [
            (i, type(outputs[x]) is Wrapper) for i, x in enumerate(self.watched) if x in outputs
        ]

        viewed = {node.owner for node in recorded.saved if node.op is VIEW} | backward.sources
        originals = {
            x: i for x, i in self.shared.items() if x in recorded.saved and saved[i] not in outputs
        }
        self.exposed = {
            x: i for x, i in originals.items() if x not in viewed
        }  # kept without an alias
        self.doubled = {x: i for x, i in originals.items() if x in viewed}
        self.aliased = [i for x, i in self.shared.items() if x not in self.exposed]
        self.with_memory = [i for i in self.shared.values() if self.types[i].numel != 0]
        self.conform_exposed = Conformer([self.types[i] for i in self.exposed.values()])
        self.conform_unpacked = Conformer(self.types[len(saved) :])


class Saved:
    """The saved tensors of one node of one replay."""

    __slots__ = (
        *("__weakref__", "_doubles", "_freed", "_packed", "_plan", "_sizes", "_versions"),
        *("_views", "_watched", "tensors"),
    )

    def __init__(self, plan: SavePlan, values: list[Any]) -> None:
        self._plan, self._sizes, value_at = plan, values[-1], values.__getitem__
        self._freed: Collection[int] = ()  # the masks of the nodes that a backward has freed
        self._packed = list(map(value_at, plan.packed))
        self.tensors = tensors = list(map(value_at, plan.saved))
        self._doubles = list(map(tensors.__getitem__, plan.doubled.values()))
        self._views = [(values[i].data, values[i]) for i in plan.saved_views.values()]
        for i in plan.aliased:
            tensors[i] = tensors[i].data
        self._watched = watched = list(map(value_at, plan.watched))
        for i, is_wrapper in plan.own:
            watched[i] = _detached_wrapper(watched[i]) if is_wrapper else watched[i].detach()
        self._versions = _torch.versions_of(watched)

    def is_spent(self, wanted: Wanted) -> bool:
        """Whether an earlier backward has freed a node that this one needs."""
        return any(map(wanted.any_of, self._freed))

    def check(self, ctx: Any, wanted: Wanted) -> None:
        """Raise the errors that eager's nodes would."""
        for mask, failure in self._plan.recorded.failures.items():
            if wanted.any_of(mask):
                raise copy.copy(failure)
        if self._freed and self.is_spent(wanted):
            ctx.saved_tensors  # noqa: B018  (the engine has marked the node, so torch raises)
        if self._watched and _torch.versions_of(self._watched) != self._versions:
            masks = self._plan.watched.values()
            for tensor, mask, then in zip(self._watched, masks, self._versions, strict=True):
                if (now := _torch.version_of(tensor)) != then and wanted.any_of(mask):
                    raise RuntimeError(
                        "one of the variables needed for gradient computation has been modified by "
                        f"an inplace operation: [{tensor.type()} {list(tensor.shape)}] is at "
                        f"version {now}; expected version {then} instead."
                    )

    def free(self, wanted: Wanted) -> bool:
        """Mark the nodes that this backward has run as freed. Return whether all are."""
        masks = self._plan.recorded.saving_masks
        if wanted.all_of(masks):
            self._freed = masks
        else:
            self._freed = {*self._freed, *filter(wanted.any_of, masks)}
        if len(self._freed) < len(masks):
            return False
        self.tensors = self._packed = self._watched = self._doubles = self._views = []
        return True

    def unpack(self, wanted: Wanted) -> list[torch.Tensor]:
        """Call the unpack hooks. Zeros replace a tensor that no wanted gradient needs."""
        first = len(self._plan.saved)
        return [
            self._packed[i].unpack() if wanted.any_of(mask) else self._zeros(first + i)
            for i, mask in enumerate(self._plan.recorded.unpacking_masks)
        ]

    def graph_inputs(self, unpacked: list[torch.Tensor]) -> Sequence[torch.Tensor] | None:
        """Return the saved tensors in the layouts that the kernels expect, or None."""
        inputs = self._checked() if self.tensors else self._saved_values()
        if inputs is None or not unpacked:
            return inputs
        conformed = self._plan.conform_unpacked(unpacked, self._sizes)
        return None if conformed is None else [*inputs, *conformed]

    def _checked(self) -> list[torch.Tensor] | None:
        plan, inputs = self._plan, self.tensors
        tensor_at = inputs.__getitem__
        if plan.doubled:
            aliases = map(tensor_at, plan.doubled.values())
            if not all(map(_is_same, aliases, self._doubles)):
                return None
        if self._views and not all(itertools.starmap(_is_same, self._views)):
            return None
        # FSDP frees a weight's storage in place, and may not restore one that eager does not read.
        read = list(map(tensor_at, plan.with_memory))
        if not all(map(_bytes_in, map(_storage_of, read))) and any(map(_is_freed, read)):
            return None
        exposed = list(map(tensor_at, plan.exposed.values()))
        conformed = plan.conform_exposed(exposed, self._sizes) if exposed else exposed
        if conformed is None:
            return None
        if conformed is not exposed:
            inputs = inputs[:]
            for i, tensor in zip(plan.exposed.values(), conformed, strict=True):
                inputs[i] = tensor
        return inputs

    def _saved_values(self) -> list[torch.Tensor]:
        return self.tensors[:] or list(map(self._zeros, range(len(self._plan.saved))))

    def _zeros(self, i: int) -> torch.Tensor:
        return shape_only.zeros(concrete(self._plan.types[i], self._sizes))

    # The remaining methods fill eager's nodes.

    def as_saved(self) -> list[torch.Tensor]:
        """Return the saved inputs, with placeholders for originals, which nothing reads."""
        inputs = self._saved_values()
        for i in self._plan.exposed.values():
            inputs[i] = shape_only.empty(concrete(self._plan.types[i], self._sizes))
        return inputs

    def is_only_original(self, owner: Node) -> bool:
        return owner in self._plan.exposed

    def originals(self) -> dict[Node, torch.Tensor]:
        exposed = {x: self.tensors[i] for x, i in self._plan.exposed.items() if self.tensors}
        views = zip(self._plan.saved_views, (view for _, view in self._views), strict=False)
        return exposed | dict(views) | dict(zip(self._plan.doubled, self._doubles, strict=False))

    def input_aliases(self) -> Iterator[tuple[Node, torch.Tensor]]:
        """Yield aliases that share the inputs' version counters, for a double backward to check."""
        plan = self._plan
        watched = dict(zip(plan.watched, self._watched, strict=False))
        for owner, i in plan.shared.items() if self.tensors else ():
            if owner.op is INPUT and owner not in plan.exposed:
                alias = watched.get(plan.saved[i], self.tensors[i]).detach()
                alias.data = self.tensors[i]
                yield owner, alias


def _detached_wrapper(wrapper: torch.Tensor) -> torch.Tensor:
    with _torch.DisableDispatch():  # only its version counts, so its own Python need not run
        return wrapper.detach()


def _is_freed(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not _bytes_in(_storage_of(tensor))


def _is_same(alias: torch.Tensor, original: torch.Tensor) -> bool:
    if alias.dtype is not original.dtype or alias.device != original.device:
        return False
    return alias.is_meta or alias.is_set_to(original)
