"""Measures a model on an NVIDIA GPU, against the CPU alone: gpu.py MODEL

For each `vram` budget it checks the logits, and measures decoding and prompts of several lengths. Prompts are run three
times: as the measured crossover decides, with every missing expert copied, and with none.
"""

import argparse
import math
import random
from functools import partial
from pathlib import Path

import numpy as np
from measuring import interleaved, print_table

import hybridload
from hybridload.backends.torch.hybrid import HybridBank
from hybridload.loading.devices import open_gpu

PROMPTS = [8, 32, 128, 512, 2048]


def prefill(model: hybridload.Model, tokens: int) -> float:
    prompt = random.choices(range(model.checkpoint.config["vocab_size"]), k=tokens)  # no prefix to reuse
    return model.generate(prompt, max_new_tokens=1).stats.prefill_speed


def decode(model: hybridload.Model) -> float:
    return model.generate("Once upon a time", max_new_tokens=128, temperature=0.7, ignore_eos=True).stats.decode_speed


def prefill_with(model: hybridload.Model, banks: list, crossover: float, tokens: int) -> float:
    for bank in banks:
        bank.crossover = crossover
    return prefill(model, tokens)


def measure(path: str, vram: str, on_cpu: hybridload.Model, rounds: int) -> None:
    text = on_cpu.tokenizer.encode(Path(__file__).parent.parent.joinpath("LICENSE").read_text())[:256]
    with hybridload.load(path, device="cuda", vram=vram, context=4096) as model:
        logits, expected = model.logits(text), on_cpu.logits(text)
        error = np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))
        backend = model._engine.runner.backend
        banks = [
            bank for bank in getattr(backend, "_second", backend)._leaves._banks.values() if type(bank) is HybridBank
        ]
        measured = banks[0].crossover if banks else math.inf
        print(f"\n{model.plan}\nCrossover: {measured} tokens. Median error against the CPU: {error:.4f}\n")
        if not error < 0.1:  # the CPU rounds activations to 8 bits, which accounts for a few percent
            raise SystemExit("The GPU's logits are wrong.")
        rows = []
        for tokens in PROMPTS:
            ways = {each: partial(prefill_with, model, banks, each, tokens) for each in (2, math.inf, measured)}
            speeds = interleaved({"cpu": partial(prefill, on_cpu, tokens), **ways}, rounds)
            ratios = (f"{speeds[each] / speeds['cpu']:.2f}" for each in (measured, 2, math.inf))
            rows.append([f"Prompt of {tokens}", f"{speeds['cpu']:.1f}", *ratios])
        speeds = interleaved({"cpu": partial(decode, on_cpu), "gpu": partial(decode, model)}, rounds)
        rows.append(["Decode", f"{speeds['cpu']:.1f}", f"{speeds['gpu'] / speeds['cpu']:.2f}", "", ""])
        print_table([f"vram={vram}", "CPU, tokens/s", "GPU, times that", "Copying all", "Copying none"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--vram", nargs="+", default=["300M", "800M", "2G"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    try:
        open_gpu("cuda")
    except hybridload.HybridLoadError as error:
        print(f"Skipped. {error}")
        return
    with hybridload.load(arguments.model, device="cpu", context=4096) as on_cpu:
        for vram in arguments.vram:
            measure(arguments.model, vram, on_cpu, arguments.rounds)


if __name__ == "__main__":
    main()
