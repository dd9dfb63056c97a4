"""The functions of torch.distributed.

Graphs never communicate. Communication runs eagerly at a graph break, so it happens once and in
eager's order, whether a rank captures, replays or runs eagerly.
"""

from __future__ import annotations

from typing import Any

from firstlight.capture.models import ops
from firstlight.diagnostics import Reason
from firstlight.interpreter.machine import Args, Kwargs, Machine, Model
from firstlight.interpreter.protocols import attributes


def _query(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Record a query about an existing process group as a guarded read."""
    group = [*args, *kwargs.values()]
    if set(kwargs) - {"group"} or not all(x is None or vm.ledger.is_old(x) for x in group):
        return vm.opaque(function, args, kwargs)
    with vm.unrecorded(function.__name__):
        return vm.ledger.read(function, *group)


def _run_wrapped_module(vm: Machine, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Skip DDP's context manager, which only informs Dynamo and would prevent graph breaks."""
    return vm.dispatch(attributes.get(vm, args[0], "module"), args[1:], kwargs)


_DDP, _DTENSOR = "nn/parallel/distributed.py", "distributed/tensor/_api.py"
_CONVERSIONS = ("from_local", "to_local", "redistribute", "full_tensor")
_COLLECTIVES = ("all_reduce", "all_gather_single", "reduce_scatter_single", "all_to_all_single")
# Interpreting these would only discover many graph breaks, one for each call.
_COMMUNICATING = [
    *((_DDP, f"DistributedDataParallel._{name}_forward") for name in ("pre", "post")),
    *((_DTENSOR, f"DTensor.{name}") for name in _CONVERSIONS),
    *(("distributed/_functional_collectives.py", name) for name in _COLLECTIVES),
    (_DTENSOR, "distribute_module.<locals>.<lambda>"),
    ("distributed/fsdp/_fully_shard/_fsdp_common.py", "_dynamo_disable.<locals>.wrapper"),
    ("distributed/c10d_logger.py", "_exception_logger.<locals>.wrapper"),
]
_GRAPH_BREAK = ops.graph_break(Reason.OPAQUE_CALL, "torch.distributed may communicate here")
_QUERIES = ("get_rank", "get_world_size", "is_initialized")
OVERRIDES: dict[tuple[str, str], Model] = {
    **dict.fromkeys(_COMMUNICATING, _GRAPH_BREAK),
    **{("distributed/distributed_c10d.py", name): _query for name in _QUERIES},
    (_DDP, "DistributedDataParallel._run_ddp_forward"): _run_wrapped_module,
}
