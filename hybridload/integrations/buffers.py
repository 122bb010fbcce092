"""Buffers that no checkpoint holds, such as rotary frequencies, for a module that was built on the meta device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Initializer = Callable[[nn.Module], object]


def _reset(module: Any) -> None:
    module.reset_parameters()


def _initializer(root: nn.Module, path: str) -> Initializer:
    """That of the nearest transformers model above the module at `path`, or else PyTorch's convention."""
    names = path.split(".") if path else []
    above: list[Any] = [root.get_submodule(".".join(names[:depth])) for depth in range(len(names), -1, -1)]
    models = (each for each in above if hasattr(each, "config") and hasattr(each, "_init_weights"))
    return next((model._init_weights for model in models), _reset)


def _initialized(module: nn.Module, initialize: Initializer, filler: int) -> dict[str, Any]:
    """The buffers of a stand-in, so that the module itself does not change."""
    twin = copy.copy(module)
    twin._modules = {}
    twin._parameters = {
        name: each if each is None else nn.Parameter(torch.empty(each.shape, device="meta"))
        for name, each in module._parameters.items()
    }
    twin._buffers = {
        name: each if each is None else torch.full(each.shape, filler, dtype=each.dtype, device="cpu")
        for name, each in module._buffers.items()
    }
    with torch.no_grad(), torch.device("cpu"):
        initialize(twin)
    return twin._buffers


def computed_buffer(root: nn.Module, name: str) -> torch.Tensor | None:
    """None if nothing computes it. That shows in a result which depends on what the buffer held before."""
    path, _, attribute = name.rpartition(".")
    module, initialize = root.get_submodule(path), _initializer(root, path)
    try:
        first, second = (_initialized(module, initialize, filler)[attribute] for filler in (0, 1))
    except AttributeError:
        return None
    return first if torch.equal(first, second) else None
