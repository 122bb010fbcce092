"""What is tried on a GPU while a model loads: that the kernels are right there, and when copying an expert pays."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from hybridload.backends.torch.hybrid import HybridBank
from hybridload.backends.torch.matrices import Matrices
from hybridload.backends.torch.staging import Staging
from hybridload.checkpoint.parts import Parts
from hybridload.errors import UnavailableError
from hybridload.planning.layout import Layout, layout_of

_CHECKED_ROWS = 4
_TIMED_EXPERTS = 4
_TIMED_TOKENS = 33


def _agrees(staging: Staging, layout: Layout) -> bool:
    gpu, rows = staging.gpu, layout.rows[:_CHECKED_ROWS]
    expected = torch.from_numpy(layout.tensor.row_values(rows))
    if not expected.isfinite().all():  # the file's fault, which running it reports
        return True
    matrix = Matrices.upload(staging, [Layout(layout.tensor, rows)])
    x = torch.cos(torch.arange(expected.shape[1], dtype=torch.float32, device="cpu"))[None]
    for dtype in (torch.float32, torch.float16):
        values, limits = gpu.to_host(matrix.dequantize(range(len(rows)), dtype))[0].float(), torch.finfo(dtype)
        if not (values - expected).abs().max() <= 4 * limits.eps * (expected.abs().max() + limits.tiny):
            return False
    error = gpu.to_host(matrix.multiply(gpu.from_host(x))) - (x.double() @ expected.double().T)
    return bool(error.abs().max() <= 1e-4 * expected.abs().sum(1).max())


def check_types(staging: Staging, parts: Parts) -> None:
    """Compares the GPU with the CPU on a few rows of each type in the model."""
    views = (parts.view(part.name) for part in parts if part.columns)
    layouts = (layout for view in views if (layout := layout_of(replace(view, transposed=False))))
    for name, layout in {each.tensor.type.name: each for each in layouts}.items():
        if not _agrees(staging, layout):
            raise UnavailableError(
                f"{staging.gpu.name} and the CPU disagree on {name} weights ({layout.tensor.name}). "
                "Build the CUDA extension again for this GPU, or pass device='cpu'.",
                device=staging.gpu.name,
                type=name,
            )


def _seconds(work: Callable[[], object]) -> float:
    """The best of three, as the first reads the disk."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def crossover(copying: float, one_token: float, each_further_token: float) -> float:
    """The tokens from which the CPU takes longer than a copy. A single token always stays on the CPU."""
    return max(2, math.ceil(1 + (copying - one_token) / each_further_token)) if each_further_token > 0 else math.inf


def measure_crossover(bank: HybridBank) -> float:
    gpu, numbers = bank.slots.gpu, range(min(_TIMED_EXPERTS, bank.count))
    x = torch.from_numpy(np.ones((_TIMED_TOKENS, bank.parts.spec.hidden), np.float32))
    choices = x.new_ones(_TIMED_TOKENS, 2, len(numbers))
    choices[:, 0] = x.new_tensor(numbers)
    on_gpu = gpu.from_host(x)

    def copy_and_run() -> None:
        for number, slot in bank.send(numbers, keep=False):
            bank.single(number, slot, on_gpu)
        gpu.mark().synchronize()

    one, many = _seconds(lambda: bank.on_cpu.mix(x[:1], choices[:1])), _seconds(lambda: bank.on_cpu.mix(x, choices))
    return crossover(_seconds(copy_and_run), one, (many - one) / (_TIMED_TOKENS - 1))
