"""Finds out whether a backward that reaches a tensor would call Python hooks."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from firstlight import _torch

# The hook dicts of AccumulateGrad nodes. A node keeps its leaf alive, so the id in a key is valid.
_node_hooks: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def has_hooks(tensor: torch.Tensor) -> bool:
    if _torch.has_hooks(tensor):
        return True
    # A leaf's node has hooks only while something keeps it alive, and then it holds the leaf.
    if _torch.is_held_by_python_alone(tensor) or not (tensor.is_leaf and tensor.requires_grad):
        return False
    return bool(_hooks_of(tensor, "register_hook") or _hooks_of(tensor, "register_prehook"))


def _hooks_of(leaf: torch.Tensor, register: str) -> Any:
    """A node does not expose its hooks, but the handle of a new hook exposes their dict."""
    key = id(leaf), leaf.dtype, register
    hooks = _node_hooks.get(key)
    if hooks is None:
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        with getattr(node, register)(id) as handle:
            hooks = _node_hooks[key] = handle.hooks_dict_ref()
    return hooks
