"""Keeps torch's threads out of the way of ours during small steps.

After each of torch's parallel operations its idle threads spin, on the very cores that our kernels need next.
"""

import functools
import threading
import types
from typing import Any

import torch
from transformers import GenerationMixin

# New tokens x positions x hidden width. Up to here, one thread does a layer's attention in about the time that the
# spinning costs, a few tenths of a millisecond.
_SMALL_STEP = 2**20


class _Loan(threading.local):
    threads = 0  # what torch gets back; 0 while it has them
    generating = False  # between two steps, choosing a token would wake them too


_loan = _Loan()


def _give_back() -> None:
    if _loan.threads:
        torch.set_num_threads(_loan.threads)
        _loan.threads = 0


def _before_step(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _give_back()
    ids, cache = kwargs.get("input_ids"), kwargs.get("past_key_values")
    if ids is not None and ids.is_cpu and not torch.is_grad_enabled():
        positions = ids.shape[-1] + (0 if cache is None else int(cache.get_seq_length()))
        if ids.numel() * positions * decoder.config.hidden_size <= _SMALL_STEP:
            _loan.threads = torch.get_num_threads()
            torch.set_num_threads(1)


def _after_step(*_: object) -> None:
    if not _loan.generating:
        _give_back()


@functools.wraps(GenerationMixin.generate)
def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    outer, _loan.generating = _loan.generating, True  # an assistant model generates inside another's call
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        _loan.generating = outer
        _after_step()


def take_small_steps_alone(model: Any) -> None:
    model.base_model.register_forward_pre_hook(_before_step, with_kwargs=True)
    model.base_model.register_forward_hook(_after_step, always_call=True)
    model.generate = types.MethodType(_generate, model)
