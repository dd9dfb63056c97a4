"""The functions of torch.distributed.

No graph communicates. Whatever does runs natively between regions, and so once and in eager's
order, whether a rank captures, replays or runs eagerly.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firstlight.diagnostics import Reason
from firstlight.interpreter.models.rules import Model
from firstlight.interpreter.protocols import attributes

if TYPE_CHECKING:
    from firstlight.interpreter.machine import Machine

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def _natively(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    vm.break_or_refuse(Reason.OPAQUE_CALL, "torch.distributed may communicate here")
    return vm.native(function, args, kwargs)


def _ask(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """A question about a process group, which guards ask again."""
    group = [*args, *kwargs.values()]
    if set(kwargs) - {"group"} or not all(x is None or vm.ledger.is_old(x) for x in group):
        return vm.opaque(function, args, kwargs)
    with vm.aside(function.__name__):
        return vm.ledger.read(function, *group)


def _run_wrapped_module(vm: Machine, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """The generator around this call only informs Dynamo, and would bar any split inside."""
    return vm.dispatch(attributes.get(vm, args[0], "module"), args[1:], kwargs)


_DDP, _DTENSOR = "nn/parallel/distributed.py", "distributed/tensor/_api.py"
_CONVERSIONS = ("from_local", "to_local", "redistribute", "full_tensor")
_COLLECTIVES = ("all_reduce", "all_gather_single", "reduce_scatter_single", "all_to_all_single")
# Following these would find many small splits, one call at a time.
_COMMUNICATING = [
    *((_DDP, f"DistributedDataParallel._{name}_forward") for name in ("pre", "post")),
    *((_DTENSOR, f"DTensor.{name}") for name in _CONVERSIONS),
    *(("distributed/_functional_collectives.py", name) for name in _COLLECTIVES),
    (_DTENSOR, "distribute_module.<locals>.<lambda>"),
    ("distributed/fsdp/_fully_shard/_fsdp_common.py", "_dynamo_disable.<locals>.wrapper"),
    ("distributed/c10d_logger.py", "_exception_logger.<locals>.wrapper"),
]
_QUESTIONS = ("get_rank", "get_world_size", "is_initialized")
OVERRIDES: dict[tuple[str, str], Model] = {
    **dict.fromkeys(_COMMUNICATING, _natively),
    **{("distributed/distributed_c10d.py", name): _ask for name in _QUESTIONS},
    (_DDP, "DistributedDataParallel._run_ddp_forward"): _run_wrapped_module,
}
