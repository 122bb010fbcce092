"""The `hybridload` command. Each subcommand is a module here, imported only when it is asked for."""

import importlib
import os
from typing import Any

import click

from hybridload import system
from hybridload.cli.command_line import CheckedCommand, debug_flag, did_you_mean
from hybridload.cli.terminal import reporting_errors

_COMMANDS = (
    *("chat", "list", "pull", "inspect", "convert", "imatrix"),
    *("diff", "perplexity", "bench", "doctor", "serve", "cache"),
)


class _Commands(click.Group):
    """The subcommands, each imported when it is asked for."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        system.prepare_terminal()
        os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")  # `Repository` makes up for their lack
        options["windows_expand_args"] = False  # click would expand ~, * and %NAME% everywhere, even in a prompt
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return CheckedCommand(importlib.import_module(f"{__name__}.{cmd_name}").command)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not (args[0] in _COMMANDS or args[0].startswith("-") or ctx.resilient_parsing):
            remedy = did_you_mean(args[0], _COMMANDS) or f" They are: {', '.join(_COMMANDS)}."
            ctx.fail(f"There is no command {args[0]!r}.{remedy}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        with reporting_errors(ctx):
            return super().invoke(ctx)


@click.group(
    "hybridload",
    cls=_Commands,
    params=[debug_flag()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="hybridload")
def main() -> None:
    """Runs language models from GGUF, safetensors or a mix, straight from the files.

    A model is a file, a folder, a Hub id such as ORG/REPO or ORG/REPO:Q4_K_M, or ollama:NAME.
    """
