"""Tells which compiled callables are alike enough to look at each other's captures.

Guards alone decide what may be replayed. The outline only keeps unrelated callables apart, so that
they try none of each other's guards, and the sizes of one do not become symbols in another.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from firstlight import _torch
from firstlight.interpreter.state.values import cell_contents, native_base

_MAX_DEPTH = 6  # of the search through closures and attributes
_MAX_ITEMS = 16  # that are searched in a list, a tuple or a dict
_MODELS = (torch.nn.Module, torch.optim.Optimizer)


def outline(target: Any) -> int:
    """Hash the code, the classes of the modules and the shapes of the weights that it holds."""
    with _torch.DisableFunctions():
        return hash((id(type(target)), *_parts(target, 0, set())))


def _parts(value: Any, depth: int, seen: set[int]) -> Iterator[Hashable]:
    """None of the value's code is run."""
    kind = type(value)
    if id(value) in seen or depth > _MAX_DEPTH:
        return
    seen.add(id(value))
    held: list[Any] = []
    if issubclass(kind, torch.nn.Parameter):
        yield None if value.is_nested or torch.nn.parameter.is_lazy(value) else value.shape
    elif issubclass(kind, torch.nn.Module):
        attributes = _attributes(value)
        yield id(kind)
        held = [x for name in ("_parameters", "_modules") for x in _values(attributes.get(name))]
        depth -= 1  # Models nest as deep as they like.
    elif issubclass(kind, torch.optim.Optimizer):
        yield id(kind)
        groups = _attributes(value).get("param_groups", ())
        held = [weight for group in groups for weight in group.get("params", ())]
    elif kind is types.FunctionType:
        yield id(value.__code__)
        held = [*map(cell_contents, value.__closure__ or ()), *(value.__defaults__ or ())]
    elif kind is types.MethodType:
        held = [value.__func__, value.__self__]
    elif kind is functools.partial:
        held = [value.func, *value.args, *value.keywords.values()]
    elif kind is types.BuiltinFunctionType:
        yield value.__name__
    elif kind in (list, tuple, dict):
        items = list(itertools.islice(value.values() if kind is dict else value, _MAX_ITEMS))
        held = [x for x in items if issubclass(type(x), _MODELS)]
    elif not issubclass(kind, (type, types.ModuleType)):
        held = [x for x in _values(_attributes(value)) if issubclass(type(x), _MODELS)]
    for part in held:
        yield from _parts(part, depth + 1, seen)


def _attributes(value: Any) -> dict[str, Any]:
    """A proxy may define its own ``__dict__``, in Python or in C, which must not run."""
    for base in type(value).__mro__:
        descriptor: Any = vars(base).get("__dict__")
        is_plain = type(descriptor) is types.GetSetDescriptorType and native_base(base) is not base
        if is_plain or base is types.SimpleNamespace:
            return descriptor.__get__(value)
    return {}


def _values(mapping: Any) -> list[Any]:
    return list(dict.values(mapping)) if issubclass(type(mapping), dict) else []
