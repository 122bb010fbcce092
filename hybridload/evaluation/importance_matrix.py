"""Collects an importance matrix: for each matrix and each expert, the sums of the squares of its inputs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hybridload.architecture.decoder import record_decoder
from hybridload.architecture.tensors import EMBEDDING
from hybridload.backends.interface import Span
from hybridload.backends.kv_cache import pages_for
from hybridload.backends.pipeline import Pipeline
from hybridload.checkpoint.opened import Checkpoint
from hybridload.checkpoint.parts import Parts
from hybridload.conversion.job import refuse_bad_name, refuse_in_use, refuse_overwriting
from hybridload.conversion.staging import Staging
from hybridload.conversion.writing import File, gguf_file, write_file, writing_to
from hybridload.errors import ComputeError, OptionError, WriteError, printable
from hybridload.loading.stages import start_pipeline
from hybridload.options import LoadOptions
from hybridload.program import operations as ops
from hybridload.program.operations import Operation, Program, SumSquares, Weight
from hybridload.program.slots import Row, Slot
from hybridload.progress import Progress
from hybridload.quantization.importance import COUNTS, SUMS
from hybridload.quantization.quantizers import OutputTensor, constant
from hybridload.schema.table import Entry
from hybridload.views import as_array

Squares = dict[str, SumSquares]  # by the name of a part


class _Observer:
    """Rewrites a model's program to sum the squares of each matrix's inputs. No token gets logits."""

    def __init__(self, parts: Parts) -> None:
        self.squares: Squares = {}
        decoder = record_decoder(parts.spec, parts.table)
        row = Row(decoder.row_width)  # a dense block may run while routed experts do, so each kind has its own room
        widths = [each.width for each in decoder.operations if isinstance(each, ops.Mlp)]
        self._dense = row.allocate(1, max(widths, default=0))
        self._routed = row.allocate(1, max((each.choices.width * each.width for each in decoder.experts), default=0))
        self._after_experts: list[Operation] = []
        operations = tuple(each for operation in decoder.operations for each in self._observed(operation))
        self.program: Program = replace(decoder, operations=operations, row_width=row.width, vocabulary=0)

    def _sum(self, weights: Sequence[Weight], x: Slot, rows: int, choices: Slot | None = None) -> SumSquares:
        operation = SumSquares(x, choices, np.zeros((rows, x.width), np.float32), np.zeros(rows, np.int64))
        self.squares |= {f"{weight.name}.weight": operation for weight in weights}
        return operation

    def _observed(self, op: Operation) -> Iterator[Operation]:
        match op:
            case ops.Linear():
                yield from (self._sum(op.weights, op.x, 1), op)
            case ops.BatchedLinear():
                yield from (self._sum([op.weight], op.x, op.x.heads), op)
            case ops.Mlp(weights=(*widening, down)):
                activated = self._dense.columns(0, op.width)
                yield replace(op, activated=activated)
                yield from (self._sum(widening, op.x, 1), self._sum([down], activated, 1))
            case ops.StartExperts(weights=(*widening, down)):
                activated = self._routed.columns(0, op.choices.width * op.width).split(op.choices.width)
                yield replace(op, activated=activated)
                inputs = (widening, op.x), ([down], activated)
                self._after_experts = [self._sum(weights, x, op.count, op.choices) for weights, x in inputs]
            case ops.FinishExperts():
                yield from (op, *self._after_experts)
            case ops.KeepLogitRows():
                yield ops.Copy(op.x, op.output)
            case ops.Logits():
                pass
            case _:
                yield op


def _run(pipeline: Pipeline, chunk: Sequence[int], context: int, progress: Progress) -> None:
    pipeline.states.clear(0)
    pages = np.arange(pages_for(context), dtype=np.int32)
    for position in range(0, len(chunk), pipeline.chunk):
        token_ids = chunk[position : position + pipeline.chunk]
        pipeline.forward([Span(0, pages, token_ids, position, 0)])
        progress.advance(len(token_ids))


def collect_squares(parts: Parts, chunks: Sequence[Sequence[int]], options: LoadOptions) -> Squares:
    """Runs each chunk as a sequence of its own on the CPU, and returns the sums. Experts may stream from disk."""
    if (last := max(map(max, chunks))) >= parts.spec.vocabulary:
        message = f"The text has the token {last}, for which the model has no row. Use the model's own tokenizer."
        raise OptionError(message, option="text")
    observer = _Observer(parts)
    options = replace(options, context=options.context or len(chunks[0]), parallel=1, conversations=1)
    plan, pipeline = start_pipeline(parts, observer.program, options)
    with Progress("Collecting", sum(map(len, chunks)), "tokens") as progress:
        for chunk in chunks:
            _run(pipeline, chunk, plan.context, progress)
    for name, squares in observer.squares.items():
        if not np.isfinite(squares.sums).all():
            raise ComputeError(
                f"The inputs of {name} are not finite. Check the files with `hybridload inspect --deep`."
            )
    return observer.squares


def unreached_experts(parts: Parts, squares: Squares) -> dict[int, list[int]]:
    """Returns the experts that no token chose, for each layer that has any."""
    counts = {layer: squares[f"{block.names(layer)[0]}.weight"].counts for layer, block in parts.spec.experts.items()}
    return {layer: np.flatnonzero(each == 0).tolist() for layer, each in counts.items() if not each.all()}


def _tensors(checkpoint: Checkpoint, squares: Squares) -> Iterator[OutputTensor]:
    """Yields the sums and counts under the names that `convert` writes, and those that the model's own GGUF has."""
    parts, origin = checkpoint.base_parts, checkpoint[EMBEDDING]
    entries: dict[Entry, SumSquares] = {}
    for name in filter(parts.__contains__, squares):
        usual, *others = parts.table.gguf_holders(name)
        stored = parts.tensor_map[name][0]
        entries |= dict.fromkeys((usual, *(x for x in others if stored and stored.entry is x)), squares[name])
    for entry, own in entries.items():
        sums = own.sums if entry.transform.columns is None else own.sums[:, as_array(entry.transform.columns)]
        yield constant(entry.name + SUMS, sums, "F32", origin)
        yield constant(entry.name + COUNTS, own.counts[:, None].astype(np.float32), "F32", origin)


def imatrix_file(
    name: str, checkpoint: Checkpoint, squares: Squares, text_name: str, chunks: Sequence[Sequence[int]]
) -> File:
    """Returns the importance matrix as a GGUF file in llama.cpp's format, not yet written."""
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [printable(text_name)],
        "imatrix.chunk_count": len(chunks),
        "imatrix.chunk_size": len(chunks[0]),
    }
    return gguf_file(name, "imatrix", metadata, list(_tensors(checkpoint, squares)))


def _check_destination(path: Path, sources: Sequence[Path], force: bool) -> None:
    if path.is_dir():
        raise WriteError(f"{path} is a folder, where a file must go. Choose another --output.", path=path)
    refuse_overwriting([path], sources, "output")
    if os.path.lexists(path) and not force:
        raise WriteError(f"{path} already exists. To replace it, pass --force.", path=path)
    refuse_in_use([path])


@contextlib.contextmanager
def reserved(path: Path, sources: Sequence[Path], *, force: bool) -> Iterator[Callable[[File], None]]:
    """Refuses a destination before the long work, and gives a function that puts the whole file there at once."""

    def write(file: File) -> None:
        with Progress("Writing", file.size, "bytes") as progress:
            write_file(staging, file, 1, progress.advance)
        _check_destination(path, sources, force)  # again, as hours may have passed
        staging.commit([file.name], [])

    refuse_bad_name(path, "output")
    with writing_to(path), Staging(path.parent, path.name, force=force) as staging:
        _check_destination(path, sources, force)
        yield write
