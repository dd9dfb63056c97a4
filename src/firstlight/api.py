"""The public functions. Each imports what it needs, torch included, when it is called."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from firstlight import gc_pause
from firstlight.diagnostics import Counters, counters, forget_warnings, startup, warn_once

if TYPE_CHECKING:
    from firstlight.backends import Backend
    from firstlight.report.explanation import Explanation

_RECOMPILE_LIMIT = 16
_OWN_BACKENDS = ("native", "firstlight", "aten")
# torch.compile's other parameters, with their neutral values.
_TORCH_OPTIONS: dict[str, tuple[Any, ...]] = {
    "mode": (None, "default"),
    "options": (None, {}),
    "disable": (False,),
    "name": (None,),
    "isolate_recompiles": (False, True),  # Each callable has its own limit anyway.
    "shapes_spec": (None,),
    "dynamic_shapes": (None,),
}


def compile(
    target: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Callable[..., Any] = "native",
    background: bool = False,
    memory_budget: float = 1.0,
    freeze: bool = False,
    recompile_limit: int | None = _RECOMPILE_LIMIT,
    **torch_options: Any,
) -> Any:
    """Compile a function, a method or an ``nn.Module``. Also a decorator.

    The result behaves as ``target`` does, but for speed and float rounding. Its first call runs for
    real and is recorded; later calls that would do the same replay the recording on native code.

    Args:
        fullgraph: Raise ``CaptureError`` where a call would otherwise run eagerly.
        dynamic: With None, a size or a number becomes symbolic once it has changed. With True it
            is symbolic from the first call, and with False never.
        backend: ``"native"`` generates kernels; ``"aten"`` replays graphs on torch's own. Any
            backend of ``torch.compile``, by name or as a callable, gets the graphs as FX.
        background: Run LLVM on another thread. Until it is done, calls replay on ATen.
        memory_budget: From 0 to 1, the share of the usual saved activations to keep for the
            backward. The rest is computed again.
        freeze: Calls that need no gradients keep packed copies of the parameters, and make them
            again when a parameter changes.
        recompile_limit: The most captures to keep for each region. Past it a call runs eagerly,
            until it has recurred and can replace a capture that is no longer used.
        **torch_options: The other parameters of ``torch.compile``.
    """
    options: dict[str, Any] = {"fullgraph": fullgraph, "dynamic": dynamic, "backend": backend}
    options |= {"background": background, "memory_budget": memory_budget, "freeze": freeze}
    options["recompile_limit"] = _recompile_limit(recompile_limit)
    _validate(options, torch_options)
    again = functools.partial(compile, **options, **torch_options)
    return again if target is None else _compile(target, options | torch_options, again, None)


def _compile(target: Any, options: dict[str, Any], again: Any, route: Any) -> Any:
    _require_callable(target)
    if options.get("disable") or not _is_available():
        return target
    _import_compiler()
    import torch

    from firstlight.pipeline import Pipeline
    from firstlight.runtime import functions, modules

    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        raise TypeError(f"target is the class {target.__name__}; compile an instance of it")
    budget = float(options.get("memory_budget", 1))
    background, freeze = options.get("background", False), options.get("freeze", False)
    (backend, key), limit = _backend(options), _recompile_limit(options.get("recompile_limit"))
    pipeline = Pipeline(backend, budget, background, options.get("dynamic"), freeze, limit, key)
    settings = functions.Settings(pipeline, options["fullgraph"], route)
    if isinstance(target, torch.nn.Module):
        return modules.compiled_module(target, settings, again)
    return functions.compiled_function(target, settings)


def _backend(options: dict[str, Any]) -> tuple[Backend, str | int]:
    """Return the backend, and a key that is equal for those that build the same."""
    import torch

    from firstlight import _torch
    from firstlight.backends.aten import AtenBackend
    from firstlight.backends.cpu.backend import CpuBackend

    backend = options.get("backend", "native")
    if backend in _OWN_BACKENDS:
        return (AtenBackend(), "aten") if backend == "aten" else (CpuBackend(), "native")
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(
            f"backend must be 'native', 'aten' or a torch.compile backend, not {backend!r}"
        )
    from firstlight.backends.fx import FxBackend

    mode, settings = options.get("mode"), options.get("options")
    made = FxBackend(_torch.compile_backend(backend, mode, settings))
    if mode or settings:
        return made, id(made)
    return made, backend if isinstance(backend, str) else id(backend)


@functools.cache
def _import_compiler() -> None:
    # So many new objects would set off a full collection, which takes longer than the import.
    with gc_pause.paused(), startup.timing("import"):
        import firstlight.backends.cpu.backend
        import firstlight.pipeline
        import firstlight.runtime.modules  # noqa: F401


def _validate(options: dict[str, Any], torch_options: dict[str, Any]) -> None:
    for name in ("fullgraph", "dynamic", "background", "freeze"):
        value = options[name]
        if not isinstance(value, bool) and not (name == "dynamic" and value is None):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    backend = options["backend"]
    if not isinstance(backend, str) and not callable(backend):
        raise TypeError(f"backend must be a name or a callable, not {backend!r}")
    budget = options["memory_budget"]
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(f"memory_budget must be a number, not {budget!r}")
    if not 0 <= float(budget) <= 1:
        raise ValueError(f"memory_budget must be between 0 and 1, not {budget!r}")
    for name, value in torch_options.items():
        if name not in _TORCH_OPTIONS:
            raise TypeError(f"compile() got an unexpected keyword argument {name!r}")
        is_passed_on = name in ("mode", "options") and backend not in _OWN_BACKENDS
        if name != "disable" and not is_passed_on and value not in _TORCH_OPTIONS[name]:
            warn_once(f"torch.compile's option {name!r} has no meaning here, and is ignored")


def _recompile_limit(limit: Any) -> int:
    if limit is None:
        return _RECOMPILE_LIMIT
    if not isinstance(limit, numbers.Integral) or isinstance(limit, bool):
        raise TypeError(f"recompile_limit must be an integer, not {limit!r}")
    if int(limit) < 1:
        raise ValueError(f"recompile_limit must be at least 1, not {limit!r}")
    return int(limit)


def _require_callable(target: Any) -> None:
    if not callable(target):
        raise TypeError(f"target must be callable, not {type(target).__name__}")


def _is_available() -> bool:
    if os.environ.get("FIRSTLIGHT_DISABLE", "0") not in ("", "0"):
        return False
    if any(os.environ.get(f"{name}_DISABLE") == "1" for name in ("TORCH_COMPILE", "TORCHDYNAMO")):
        return False
    import torch

    try:
        from firstlight import _torch  # noqa: F401
    except (AttributeError, ImportError) as error:
        warn_once(f"torch {torch.__version__} is not supported ({error}); everything runs eagerly")
        return False
    return True


def disable(target: Any) -> Any:
    """Wrap a function so that it always runs eagerly, as does any compiled call that reaches it."""
    _require_callable(target)
    if not _is_available():
        return target
    from firstlight.runtime import functions

    return functions.disabled_function(target)


def explain(compiled: Any) -> Explanation:
    """Report on the calls so far: graphs, kernels, guards, recaptures, fallbacks and times."""
    from firstlight.report import explanation

    if not _is_available():
        return explanation.Explanation("firstlight is turned off", (), ())
    from firstlight.runtime import modules

    dispatchers = modules.dispatchers_of(compiled)
    if not dispatchers:
        kind = type(compiled).__name__
        raise TypeError(f"explain() takes what firstlight.compile returned, not this {kind}")
    return explanation.explain(dispatchers)


def stats() -> Counters:
    """Return a snapshot of the counts for the whole process."""
    return dataclasses.replace(counters)


def wait() -> None:
    """Build every graph that has been captured, and return when all builds are done."""
    if _is_available():
        from firstlight.runtime import build, dispatch

        for dispatcher in list(dispatch.dispatchers):
            dispatcher.build_pending()
        build.finish_background_builds()


def reset() -> None:
    """Forget all that was compiled in this process, and zero the counts."""
    from firstlight.diagnostics import tally

    if _is_available():
        from firstlight.runtime import dispatch

        dispatch.forget_all()
    vars(counters).update(vars(Counters()))
    forget_warnings()
    tally.clear_all()


def install() -> None:
    """Route this process's calls of ``torch.compile`` and ``Module.compile`` to firstlight.

    Calls on devices other than the CPU, and torch's own internal calls, still go to torch.
    """
    if _is_available():
        from firstlight import dropin

        dropin.install(_compile, compile)


def uninstall() -> None:
    """Undo ``install``. Compiled callables keep working."""
    from firstlight import dropin

    dropin.uninstall()


compile.__module__ = "firstlight"  # a pickle of a compiled module names only what is public
