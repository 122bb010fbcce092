"""Writes the C++ codebook tables from those in the `gguf` package: codebooks.py OUTPUT."""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gguf import quants

# The codes that stand for 0. They match the `Coding` of each type in csrc/quant.
GRID_ZERO, IQ4_ZERO, FP4_ZERO = 64, 128, 16


def table(element: str, name: str, values: Iterable[int]) -> str:
    return f"HL_TABLE {element} k{name}[] = {{{', '.join(map(str, values))}}};"


def grid_tables(name: str, *, signed: bool) -> list[str]:
    codec = getattr(quants, name)
    codec.init_grid()
    grid = codec.grid.reshape(codec.grid_shape)
    levels = np.unique(grid).astype(int)
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28][: grid.shape[1]])
    tables = [table("uint32_t", f"Grid{name}", (np.searchsorted(levels, grid) << shifts).sum(axis=1))]
    if signed:
        padded = np.pad(levels, (0, 8 - len(levels)))
        tables.append(table("uint8_t", f"Levels{name}", [*GRID_ZERO + padded, *GRID_ZERO - padded]))
    return tables


def header() -> str:
    lines = ["#pragma once", "#include <cstdint>"]
    lines += ["#ifndef HL_TABLE", "#define HL_TABLE inline constexpr", "#endif"]  # a GPU needs them in its own memory
    lines.append("namespace hybridload {")
    for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"):
        lines += grid_tables(name, signed=True)
    lines += grid_tables("IQ1_S", signed=False)
    lines.append(table("uint8_t", "LevelsIQ4", (IQ4_ZERO + v for v in quants.IQ4_NL.kvalues)))
    lines.append(table("uint8_t", "LevelsFP4", (FP4_ZERO + v for v in quants.MXFP4.kvalues)))
    return "\n".join([*lines, "}", ""])


if __name__ == "__main__":
    output, text = Path(sys.argv[1]), header()
    if not output.exists() or output.read_text() != text:  # an unchanged file rebuilds nothing
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text)
