"""Measures hybridload, and prints Markdown tables. docs/performance.md has the results."""

import argparse
import inspect
import json
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    accuracy,
    agent,
    cluster,
    commands,
    embeddings,
    experts,
    features,
    gpu,
    image,
    many_threads,
    quant_types,
    shapes,
    speed,
    start_up,
    streaming,
)
from benchmarks.large_configs import CONFIGS


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def build_parser() -> argparse.ArgumentParser:
    """A subcommand is a function: its docstring is the help, and each of its parameters is an argument."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="SUBCOMMAND")

    def subcommand(function: Callable[..., None], rounds: int | None = None) -> Callable[..., object]:
        text = inspect.getdoc(function)
        own = subparsers.add_parser(
            function.__name__.replace("_", "-"),
            help=text.splitlines()[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        own.set_defaults(function=function)
        if rounds:
            own.add_argument("--rounds", type=int, default=rounds, help="turns that each contender takes")
        return own.add_argument

    add = subcommand(speed.speed, rounds=3)
    add("models", nargs="+", type=existing)
    add("--peer", type=existing, nargs="+", default=[], help="llama-bench; --batch needs llama-batched-bench beside it")
    add("--prompts", type=int, nargs="*", default=[512], help="the lengths to prefill")
    add("--new-tokens", type=int, default=32)
    add("--depth", type=int, help="also decode after this many tokens")
    add("--batch", type=int, nargs="+", default=[], help="also decode so many requests together")
    add("--threads", type=int)
    add("--evict", action="store_true", help="read each file afresh, and not as the page cache has it")
    add("--limits", action="store_true", help="also measure the machine's limits, which needs a C++ compiler")

    add = subcommand(experts.experts, rounds=5)
    add("models", nargs="+", type=existing)
    add("--tokens", type=int, nargs="+", default=[1, 32, 512], help="in a pass")
    add("--threads", type=int)

    add = subcommand(embeddings.embeddings, rounds=3)
    add("model", help="a folder or a Hub id")
    add("--llama", type=existing, help="llama.cpp's llama-server")
    add("--sentence-transformers", type=existing, metavar="FOLDER", help="where that library is installed")
    add(
        "--types",
        nargs="+",
        default=["F32", "BF16", "Q8_0"],
        help="of the GGUFs that both hybridload and llama.cpp run",
    )
    add("--texts", type=int, default=1000)
    add("--threads", type=int)

    add = subcommand(quant_types.quant_types, rounds=3)
    add("--types", nargs="+", choices=quant_types.GGUF_TYPES, default=quant_types.GGUF_TYPES, metavar="TYPE")
    add("--peer", type=existing, nargs="+", default=[], help="llama-bench, of llama.cpp or ik_llama.cpp")
    add("--model", choices=CONFIGS, default="llama-3-8b-layers", metavar="NAME", help="whose layers to take")
    add("--size", default="100M", help="the least for the weights, which must be well over the last cache's")
    add("--new-tokens", type=int, default=8)
    add("--threads", type=int)

    add = subcommand(many_threads.many_threads)
    add("models", nargs="+", type=existing)
    add("--threads", type=int, nargs="+", default=[16, 64])
    add("--depth", type=int, default=1024, help="the position of the token")
    add("--jobs", type=int, default=0, help="also list so many of the last jobs, of which the head is the last")

    add = subcommand(gpu.gpu, rounds=1)
    add("--peer", type=existing, help="a llama-bench; --batch needs llama-batched-bench beside it")
    add("--models", nargs="+", choices=CONFIGS, default=["qwen3-30b-a3b", "qwen3.8-flash-next"], metavar="NAME")
    add("--layers", type=int, help="instead of as many as fit")
    add("--folder", type=Path, help="keeps the models for the next run")
    add("--parts", nargs="+", choices=gpu.SHARES, default=list(gpu.SHARES))
    add("--prompts", type=int, nargs="+", default=[512, 16_384], help="the lengths to prefill")
    add("--new-tokens", type=int, default=128)
    add("--depth", type=int, help="also decode after this many tokens")
    add("--batch", type=int, help="also decode this many requests together")
    add("--threads", type=int)
    add("--repetitions", type=int, default=2, help="within a round")
    add("--settings", type=int, default=2, help="how many of llama.cpp's to try, the likeliest first")
    add("--minutes", type=float, default=7.5, help="the time limit for all steps together")

    add = subcommand(shapes.shapes)
    add("name", choices=CONFIGS)
    add("path", type=Path)
    add("--layers", type=int, default=8)
    add("--busy-share", type=float, default=shapes.EVEN, help="of the choices, for a quarter of the experts")
    add("--tokenizer", type=existing, help="a GGUF whose vocabulary and chat template to take, so that it can chat")
    add("--overrides", type=json.loads, help="config fields as JSON, such as fewer experts for a smaller file")

    add = subcommand(agent.agent, rounds=1)
    add("model", type=existing)
    add("--llama", type=existing, help="llama.cpp's llama-server")
    add("--ik", type=existing, help="ik_llama.cpp's llama-server")
    add("--servers", nargs="+", default=[], metavar="COMMAND", help="any others, each as one quoted command line")
    add("--system-tokens", type=int, default=4000)
    add("--new-tokens", type=int, default=160, help="the most in a reply")

    add = subcommand(image.image, rounds=3)
    add("model", type=existing, help="a GGUF with its mmproj beside it")
    add("--llama", type=existing, help="llama.cpp's llama-server")
    add("--size", type=int, nargs=2, default=[1024, 768], metavar=("WIDTH", "HEIGHT"))

    add = subcommand(start_up.start_up, rounds=7)
    add("models", nargs="+", type=existing)

    add = subcommand(start_up.versions, rounds=7)
    add("models", nargs="+", type=existing)
    add("--against", type=existing, required=True, help="another checkout, with its kernels built in place")

    add = subcommand(streaming.streaming, rounds=3)
    add("model", type=existing)
    add("--ram", nargs="+", default=["600M", "1G", "2G", "3G"], help="the budgets")
    add("--new-tokens", type=int, default=32)

    add = subcommand(streaming.long_prompt, rounds=2)
    add("model", type=existing)
    add("--tokens", type=int, default=8192)
    add("--share", type=float, default=0.25, help="of the experts, that RAM holds")

    add = subcommand(streaming.side_request, rounds=3)
    add("model", type=existing)
    add("--tokens", type=int, default=8192, help="of the long prompt")
    add("--new-tokens", type=int, default=32)
    add("--ram", help="a budget, to have experts come from disk")

    add = subcommand(streaming.low_memory, rounds=3)
    add("model", type=existing)
    add("--available", default="1.5G", help="the memory to leave")
    add("--new-tokens", type=int, default=32)

    add = subcommand(cluster.cluster, rounds=5)
    add("model", type=existing)
    add("--prompts", type=int, nargs="*", default=[], help="the lengths to prefill")
    add("--new-tokens", type=int, default=32)
    add("--batch", type=int, nargs="+", default=[], help="also decode so many requests together")
    add("--threads", type=int, help="of each node, and of the one machine")

    add = subcommand(accuracy.accuracy)
    add("original", type=existing, help="the model's Hugging Face folder")
    add("models", nargs="+", type=existing)
    add("--tokens", type=int, default=512, help="that are compared")
    add("--depth", type=int, default=0, help="tokens of the same text before those")

    add = subcommand(features.drafts, rounds=3)
    add("model", type=existing)
    add("drafts", nargs="+", help="auto, mtp, ngram, an Eagle3 head or a model; +FILE is its draft_vocab")
    add("--tasks", nargs="+", choices=features.TASKS, default=list(features.TASKS))
    add("--new-tokens", type=int, default=128)

    add = subcommand(features.lora, rounds=9)
    add("model", type=existing, help="a GGUF")
    add("--rank", type=int, default=16)

    add = subcommand(features.long_document)
    add("model", type=existing)
    add("--tokens", type=int, default=8192)
    add("--kv-type", default="F16")

    add = subcommand(commands.server, rounds=9)
    add("model", type=existing)
    add("--new-tokens", type=int, default=256)
    add("--requests", type=int, default=1000, help="before the last reading of its memory")

    add = subcommand(commands.convert, rounds=3)
    add("source", type=existing, help="a Hugging Face folder")
    add("--peer", type=existing, help="llama.cpp's convert_hf_to_gguf.py")
    add("--scratch", type=existing, default=Path(), help="where to write; it should be on a real disk")
    return parser


def main(words: list[str] | None = None) -> None:
    arguments = vars(build_parser().parse_args(words))
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()
