"""Lightens a transformers model's steps on the CPU, where much of decoding is the cost of calling torch."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import Cache, GenerationMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hybridload.integrations.threads import Lender

# New tokens x positions x hidden width. Up to here, one thread does a layer's attention in about the time that
# torch's spinning threads would cost, a few tenths of a millisecond.
_SMALL_STEP = 2**20

_STOCK_PACKAGES = {"torch", "transformers", "peft", "hybridload"}

# Even without gradients, every operation passes through autograd's bookkeeping. Inference mode skips it too, but the
# caller could not train on the hidden states or the cache that it made.
_without_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class _Call(threading.local):
    generating = False  # between two steps, choosing a token would wake torch's threads too
    stock: nn.Module | None = None  # the decoder that is generating, if it may take short cuts


_lender, _call = Lender(), _Call()


def _cache_among(arguments: dict[str, Any]) -> Cache | None:
    """Its keyword depends on transformers' version."""
    return next((each for each in arguments.values() if isinstance(each, Cache)), None)


def _is_small(decoder: Any, kwargs: dict[str, Any]) -> bool:
    ids, cache = kwargs.get("input_ids"), _cache_among(kwargs)
    if ids is None or not ids.is_cpu or torch.is_grad_enabled():
        return False
    positions = ids.shape[-1] + (0 if cache is None else int(cache.get_seq_length()))
    return bool(ids.numel() * positions * decoder.config.hidden_size <= _SMALL_STEP)


def _is_stock(decoder: Any) -> bool:
    """Whether none of the caller's code runs inside it. That might turn gradients back on, or rearrange the model."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return False
    modules = list(decoder.modules())
    attention = ALL_ATTENTION_FUNCTIONS.get(decoder.config._attn_implementation, type(decoder))  # eager is its own
    return (
        all(code.__module__.partition(".")[0] in _STOCK_PACKAGES for code in (attention, *map(type, modules)))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in modules)
        and not any("forward" in vars(module) for module in modules if module is not decoder)
    )


def _may_skip_autograd(decoder: nn.Module) -> bool:
    """Autocast would keep its copies of trainable weights, cut off from their gradients."""
    return decoder is _call.stock and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


@contextlib.contextmanager
def _children_as_attributes(model: nn.Module) -> Iterator[None]:
    """Otherwise torch finds a child only after Python has failed to, and built an AttributeError.

    This must not last, since `add_module` would leave the attribute stale.
    """
    children = [(vars(each), dict(each._modules)) for each in model.modules()]
    try:
        for attributes, named in children:
            attributes.update(named)
        yield
    finally:
        for attributes, named in children:
            for name in named:
                attributes.pop(name, None)


def _lightened(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A hook would miss Ctrl-C."""

    @functools.wraps(forward)
    def step(decoder: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            _lender.borrow() if _is_small(decoder, kwargs) else _lender.give_back()
            with _without_autograd() if _may_skip_autograd(decoder) else contextlib.nullcontext():
                return forward(decoder, *args, **kwargs)
        finally:
            if not _call.generating:
                _lender.give_back()

    return step


@functools.wraps(GenerationMixin.generate)
def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    outer = _call.generating, _call.stock  # an assistant model generates inside another's call
    # Without autograd, a write to the caller's cache would go unnoticed by a backward pass that needs the old values.
    is_stock = model.device.type == "cpu" and _cache_among(kwargs) is None and _is_stock(model.base_model)
    stock = model.base_model if is_stock else None
    try:
        _call.generating, _call.stock = True, stock
        with contextlib.nullcontext() if stock is None else _children_as_attributes(stock):
            return type(model).generate(model, *args, **kwargs)
    finally:
        _call.generating, _call.stock = outer
        if not _call.generating:
            _lender.give_back()


def lighten_steps(model: Any) -> None:
    decoder = model.base_model
    decoder.forward = types.MethodType(_lightened(type(decoder).forward), decoder)
    model.generate = types.MethodType(_generate, model)
