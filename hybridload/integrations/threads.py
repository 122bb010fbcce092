"""Keeps torch's threads out of the way of ours during small steps.

After each of torch's parallel operations its idle threads spin, on the very cores that our kernels need next.
"""

import threading
from typing import Any

import torch
from torch import nn

# New tokens x positions x hidden width. Up to here, one thread does a layer's attention in about the time that the
# spinning costs, a few tenths of a millisecond.
_SMALL_STEP = 2**20


class _Borrowed(threading.local):
    threads = 0  # what to give back


_borrowed = _Borrowed()


def _before(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ids, cache = kwargs.get("input_ids"), kwargs.get("past_key_values")
    if ids is not None and ids.is_cpu and not torch.is_grad_enabled():
        positions = ids.shape[-1] + (0 if cache is None else int(cache.get_seq_length()))
        if ids.numel() * positions * decoder.config.hidden_size <= _SMALL_STEP:
            _borrowed.threads = _borrowed.threads or torch.get_num_threads()  # Ctrl-C skips `_after`
            torch.set_num_threads(1)


def _after(*_: object) -> None:
    if _borrowed.threads:
        torch.set_num_threads(_borrowed.threads)
        _borrowed.threads = 0


def take_small_steps_alone(decoder: nn.Module) -> None:
    decoder.register_forward_pre_hook(_before, with_kwargs=True)
    decoder.register_forward_hook(_after, always_call=True)
