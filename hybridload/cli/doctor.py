"""`hybridload doctor`: what this machine has, and whether its GPUs agree with its CPU."""

import json
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import click

from hybridload import system
from hybridload.backends.gpu import gpu_names, is_emulated
from hybridload.cli.flags import flags_of
from hybridload.cli.terminal import show
from hybridload.errors import HybridLoadError
from hybridload.evaluation import machine_checks
from hybridload.evaluation.machine_checks import Card, Host, Run
from hybridload.options import LoadOptions, options_of
from hybridload.utils import format_size

Result = TypeVar("Result")

_CARD_SECONDS = 120
_MODEL_SECONDS = 1800  # it may stream from a slow disk
_MOST_ERROR = 0.1  # of the logits, as the devices round differently


def _both_ways(speeds: tuple[float, float] | None) -> str:
    return "{:.1f} GB/s to the GPU, {:.1f} back".format(*speeds) if speeds else "refused"


def _host_rows(host: Host) -> Iterator[tuple[str, str]]:
    yield "hybridload", f"{host.version}, on Python {host.python} and {host.system}"
    yield "CPU", f"{host.cpu}, {host.threads} threads, {host.kernels} kernels"
    yield "RAM", f"{format_size(host.free_ram)} free"


def _card_rows(card: Card) -> Iterator[tuple[str, str]]:
    yield card.device, f"{card.name}, compute capability {card.capability}, {card.multiprocessors} multiprocessors"
    yield "  VRAM", f"{format_size(card.free_vram)} free of {format_size(card.vram)}"
    yield "  Driver", f"CUDA {card.driver_cuda}{' under WSL' * card.is_wsl}; built for {card.built_for_cuda}"
    yield "  Watchdog", "yes" if card.has_watchdog else "no"
    yield "  Pinning", f"{format_size(card.pinned)} of the {format_size(card.pinning_tried)} that were tried"
    yield "  Pinned", _both_ways(card.pinned_speeds)
    yield "  Pageable", _both_ways(card.pageable_speeds)
    yield "  Types", f"{len(card.right_types)} agree with the CPU, and {len(card.wrong_types)} do not"


@dataclass
class Examination:
    """Runs the checks, and prints each result as it comes or keeps it for JSON."""

    is_quiet: bool = False
    found: dict[str, Any] = field(default_factory=lambda: {"host": None, "gpus": [], "model": {}})
    problems: list[str] = field(default_factory=list)

    def _say(self, *rows: tuple[str, str]) -> None:
        if not self.is_quiet:
            for title, text in rows:
                show(f"{title:14}{textwrap.indent(text, ' ' * 14).lstrip()}")

    def _fail(self, problem: str) -> None:
        self.problems.append(problem)
        self._say(("PROBLEM", problem))

    def _attempt(self, subject: str, check: Callable[[], Result], seconds: float) -> Result | None:
        """Each check has its own process, since a GPU's fault may hang one, or last until it ends."""
        try:
            return system.call_in_child(check, seconds)
        except Exception as error:
            self._fail(f"{subject}: {error if isinstance(error, HybridLoadError | OSError) else repr(error)}")
            return None

    def check_machine(self, *, with_gpus: bool = True) -> None:
        """Describes the host, and checks each GPU."""
        self.found["host"] = asdict(host := machine_checks.describe_host())
        self._say(*_host_rows(host))
        if not (with_gpus and (is_emulated() or system.has_nvidia_driver())):
            self._say(("GPU", "none, as there is no NVIDIA driver" if with_gpus else "not asked for"))
            return
        if system.GPU_OBSTACLE:
            self._say(("GPU", system.GPU_OBSTACLE))
            return
        for device in self._attempt("CUDA", gpu_names, _CARD_SECONDS) or ():
            if card := self._attempt(device, partial(machine_checks.examine_card, device), _CARD_SECONDS):
                self.found["gpus"].append(asdict(card))
                self._say(*_card_rows(card))
                if card.wrong_types:
                    self._fail(f"{device} and the CPU disagree on {', '.join(card.wrong_types)}.")

    def _run(self, name: str, path: str, options: LoadOptions) -> Run | None:
        if run := self._attempt(
            f"The model on the {name}", partial(machine_checks.run_model, path, options), _MODEL_SECONDS
        ):
            self.found["model"][name.lower()] = {"plan": run.plan, "prefill": run.prefill, "decode": run.decode}
            speeds = f"prefill {run.prefill:,.1f} tokens/s, decode {run.decode:,.1f} tokens/s"
            self._say((f"On the {name}", speeds), ("", run.plan))
        return run

    def check_model(self, path: str, options: LoadOptions) -> None:
        """Runs a model on the CPU and then on the GPUs, and compares the logits."""
        on_cpu = self._run("CPU", path, replace(options, device="cpu", vram=None))
        if not (on_cpu and (self.found["gpus"] or options.device not in ("auto", "cpu"))):
            return
        if (on_gpu := self._run("GPU", path, options)) and on_gpu.device == "cpu":
            self._fail("The model did not go to a GPU. With --device cuda, the cause is an error.")
        elif on_gpu:
            self.found["model"]["logit_error"] = error = machine_checks.logit_error(on_gpu.logits, on_cpu.logits)
            self._say(("Logits", f"differ by {error:.2%}, and may by {_MOST_ERROR:.0%}"))
            if not error <= _MOST_ERROR:
                self._fail("The GPU and the CPU disagree on this model's logits. Run it with --device cpu.")


@click.command("doctor", short_help="Check this machine, and its GPU against its CPU.")
@click.argument("path", required=False)
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@flags_of(LoadOptions, LoadOptions.declarations().keys() - {"cluster"})
def command(path: str | None, as_json: bool, options: dict[str, Any]) -> None:
    """Shows what this machine has, and checks each GPU against the CPU, as text for a bug report.

    With the model at PATH, it also compares that model's logits and speed on both. The status is 1 if a check fails.
    """
    chosen, examination = options_of(LoadOptions, {"draft": "none"} | options), Examination(is_quiet=as_json)
    examination.check_machine(with_gpus=chosen.device != "cpu")
    if path:
        examination.check_model(path, chosen)
    if as_json:
        show(json.dumps(examination.found | {"problems": examination.problems}, indent=2))
    elif not examination.problems:
        show("No problem was found.")
    if examination.problems:
        click.get_current_context().exit(1)
