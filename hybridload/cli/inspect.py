"""hybridload inspect"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import click

from hybridload.cli.flags import plan_flags
from hybridload.cli.report import Record, Report, make_report
from hybridload.cli.terminal import show
from hybridload.options import LoadOptions, options_of
from hybridload.schema.readers import EXPERT_COUNT
from hybridload.sizes import format_size

_SIZES = {
    "num_hidden_layers": "{} layers",
    "hidden_size": "{} wide",
    **dict.fromkeys(EXPERT_COUNT, "{} experts"),
    "num_experts_per_tok": "{} chosen",
    "vocab_size": "{} tokens",
}
_SUPPLIED = {"expert_tensors": "tensors of routed experts", "other_tensors": "dense tensors"}


def _one_line(text: object) -> str:
    """A name from a file must not pass for a line of the report."""
    return str(text).replace("\n", "\\n")


def _model(report: Report) -> Iterator[str]:
    if report.sources:
        family = report.family or f"unknown ({_one_line(report.config.get('model_type', 'no config'))})"
        sizes = (
            form.format(report.config[name]) for name, form in _SIZES.items() if type(report.config.get(name)) is int
        )
        yield ", ".join([family, f"{report.parameters:,} parameters", *dict.fromkeys(sizes)])


def _source(source: Record) -> str:
    more = f" and {len(source['files']) - 1} more" if source["files"][1:] else ""
    supplied = [f"{source[key]:,} {what}" for key, what in _SUPPLIED.items() if source[key]]
    facts = f"{source['format']}, {format_size(source['bytes'])}"
    return f"{_one_line(source['files'][0])}{more} ({facts}): {' and '.join(supplied) or 'no tensors'}"


def _types(report: Report) -> Iterator[str]:
    total = sum(each["bytes"] for each in report.types.values()) or 1
    for name, each in report.types.items():
        size = each["bytes"]
        yield f"{name:<8} {size / total:>6.1%} {format_size(size):>11}  in {each['tensors']:,} tensors"


def _tensors(tensors: list[Record]) -> Iterator[str]:
    rows = [
        [
            each["type"],
            str(list(each["shape"])),
            *(" + ".join(each.get(side, [each["name"]])) for side in ("gguf", "hf")),
        ]
        for each in tensors
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row, each in zip(rows, tensors):
        cells = [cell.ljust(width) for cell, width in zip(row, widths)]
        yield _one_line("  ".join(cells if "hf" in each else cells[:-1]).rstrip())


def _show_text(report: Report, *, tensors: bool) -> None:
    sections = {
        "Model": _model(report),
        "Using": map(_source, report.sources),
        "Ignored": (f"{_one_line(file)}: {why}" for file, why in report.ignored.items()),
        "Types": _types(report),
        "Tensors": _tensors(report.tensors if tensors else []),
        "Plan": str(report.plan or "").splitlines(),
        "Notes": report.notes,
        "Warnings": report.warnings,
        "Problems": report.problems or ["none"],
    }
    for title, lines in sections.items():
        for index, line in enumerate(lines):
            show(f"{'' if index else title:10}" + line.replace("\n", "\n" + " " * 10))


@click.command("inspect", short_help="Show what a model's files hold, and what is wrong with them.")
@click.argument("path")
@click.option("--tensors", is_flag=True, help="List every tensor, with its GGUF and Hugging Face names.")
@click.option("--deep", is_flag=True, help="Read all the data, to find values that are not finite or were zeroed.")
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@plan_flags
def command(path: str, tensors: bool, deep: bool, as_json: bool, options: dict[str, Any]) -> None:
    """Shows the files at PATH, their family and types, the memory plan and every problem.

    The status is 1 if there is a problem.
    """
    report = make_report(path, options_of(LoadOptions, options), deep=deep)
    if as_json:
        record = vars(report) | {"plan": report.plan and dataclasses.asdict(report.plan)}
        text = json.dumps({key: value for key, value in record.items() if tensors or key != "tensors"})
        show(json.dumps(json.loads(text, parse_constant=str), indent=2))  # JSON has no NaN
    else:
        _show_text(report, tensors=tensors)
    click.get_current_context().exit(1 if report.problems else 0)
