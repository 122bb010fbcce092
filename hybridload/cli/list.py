"""`hybridload list`: the models on this machine, and whether each runs."""

import dataclasses
import json
import re
from pathlib import Path

import click

from hybridload.checkpoint import identity
from hybridload.checkpoint.assembly import Assembly
from hybridload.checkpoint.find_tokenizer import tokenizer_problem
from hybridload.checkpoint.scan import scan
from hybridload.cli.terminal import first_sentence, one_line, show, table, tell
from hybridload.errors import HybridLoadError
from hybridload.formats.text_files import read_json
from hybridload.loading.forecast import USUAL_BANDWIDTHS, Forecaster
from hybridload.options import LoadOptions, SourceOptions
from hybridload.progress import Progress
from hybridload.sources.stores import StoredModel, stored_models
from hybridload.utils import format_size


@dataclasses.dataclass
class _Row:
    """One model's line of the table."""

    name: str
    store: str
    bytes: int = 0
    family: str | None = None
    runs: bool = False
    remark: str = ""  # why not, or how


def _judge_by_config(row: _Row, folder: Path) -> None:
    """Judges a PyTorch model by its config alone, as torch would have to load the file to read its header."""
    found = identity.from_config(read_json(folder / "config.json"), str(folder / "config.json"))
    problems = found.findings.refusals
    row.family, row.runs = found.family.name if found.family else None, not problems
    row.remark = problems[0] if problems else "With the torch extra; only its config was checked."


def _judge(row: _Row, assembly: Assembly, forecaster: Forecaster) -> None:
    row.bytes = sum(source.files.size for source in assembly.sources)
    row.family = assembly.identity.family.name if assembly.identity.family else None
    if problems := assembly.findings.refusals:
        row.remark = problems[0]
    elif not (forecast := forecaster.forecast(assembly)):
        row.remark = "It is a draft head, for --draft."
    elif problem := tokenizer_problem(assembly.text_from):
        row.remark = problem
    elif not forecast.decode:
        row.runs, row.remark = True, forecast.notes[0]
    else:
        row.runs, row.remark = True, "With experts streamed from disk." if forecast.plan.disk.experts else ""


def _row_for(model: StoredModel, forecaster: Forecaster) -> _Row:
    row = _Row(model.name, model.store)
    row.bytes = model.files.size if model.files else 0
    try:
        if model.format == "pytorch":
            _judge_by_config(row, Path(model.path))
        else:
            _judge(row, scan(model.path, SourceOptions(select=model.format), headers_only=True), forecaster)
    except HybridLoadError as error:
        row.remark = str(error)
    return row


def _brief(remark: str) -> str:
    """A remark's first sentence, without folders, as the row already names the model."""
    return one_line(re.sub(r"(?<!\S)(?:/(?:\S*/)?|(?:[A-Za-z]:|\\)\\(?:\S*\\)?)", "", first_sentence(remark)))


def _show_table(rows: list[_Row]) -> None:
    cells = [
        [
            row.store,
            row.family or "-",
            format_size(row.bytes) if row.bytes else "-",
            "yes" if row.runs else "no",
            row.name,
        ]
        for row in rows
    ]
    heading, *lines = table([["store", "family", "size", "runs", "model"], *cells], [2])
    show(heading)
    for line, row in zip(lines, rows):
        show(line)
        if row.remark:
            show(" " * heading.index("model") + f"  {_brief(row.remark)}")
    if not all(row.runs for row in rows):
        tell("For a remedy, run: hybridload inspect MODEL")


@click.command("list", short_help="Show the models that are on this machine, and whether each runs.")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
def command(as_json: bool) -> None:
    """Shows the models in the Hub's cache and in the stores of Ollama, LM Studio and llama.cpp.

    Any other command takes a model by the name that is shown.
    """
    models, forecaster, rows = stored_models(), Forecaster(LoadOptions(), USUAL_BANDWIDTHS), []
    with Progress("Reading headers", len(models), "models") as progress:
        for model in models:
            rows.append(_row_for(model, forecaster))
            progress.advance(1)
    if as_json:
        show(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    elif not rows:
        tell("There is no model in the Hub's cache, or in the store of Ollama, LM Studio or llama.cpp.")
    else:
        _show_table(rows)
