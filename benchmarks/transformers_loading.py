"""`load_transformers` beside transformers' own `gguf_file=` loading: time, private memory and generation.

python benchmarks/transformers_loading.py MODEL.gguf

Each measurement is a new process, which has done its imports before the clock starts.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measuring import memory, print_table, seconds

LOADERS = ("transformers", "hybridload")
PROMPT_TOKENS = 32


def measure(loader: str, path: Path, tokens: int) -> dict[str, float]:
    import torch
    import transformers.modeling_gguf_pytorch_utils
    from transformers import AutoModelForCausalLM

    import hybridload
    import hybridload.integrations.pretrained

    with hybridload.open(path) as checkpoint:
        getattr(transformers, checkpoint.config["architectures"][0])  # transformers imports a class on first use
    before, started = memory(), time.perf_counter()
    if loader == "hybridload":
        model = hybridload.load_transformers(path)
    else:
        model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    loaded = time.perf_counter() - started

    def generate(count: int) -> None:
        prompt = torch.arange(1000, 1000 + PROMPT_TOKENS)[None]
        model.generate(prompt, max_new_tokens=count, do_sample=False, eos_token_id=[])

    generate(2)
    speed = tokens / min(seconds(lambda: generate(tokens)) for _ in range(2))
    print(f"{loader}: {model.dtype}, {torch.get_num_threads()} threads", file=sys.stderr)
    return {"load, s": loaded, "added private memory, MiB": (memory() - before) / 2**20, "generate, tokens/s": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=LOADERS, help="measure one, in this process")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(arguments.only, arguments.model, arguments.tokens)))
        return
    runs: dict[str, list[dict[str, float]]] = {loader: [] for loader in LOADERS}
    for loader in LOADERS * arguments.rounds:
        command = [sys.executable, __file__, str(arguments.model), f"--tokens={arguments.tokens}", f"--only={loader}"]
        runs[loader].append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    rows = []
    for name in runs["hybridload"][0]:
        theirs, ours = (statistics.median(run[name] for run in runs[loader]) for loader in LOADERS)
        rows.append([name, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.3f}"])
    print_table(["", *LOADERS, "ratio"], rows)


if __name__ == "__main__":
    main()
