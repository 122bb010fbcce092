"""Mean KL divergence from float32 transformers, beside llama.cpp's on the same files and text.

python benchmarks/accuracy.py ORIGINAL_FOLDER MODEL.gguf... [--text FILE] [--tokens 512]
"""

import argparse
from pathlib import Path

import llama_cpp
import numpy as np
import torch
import transformers
from measuring import print_table

import hybridload


def divergence(expected: torch.Tensor, logits: np.ndarray) -> float:
    return (expected.exp() * (expected - torch.from_numpy(logits).log_softmax(-1))).sum(-1).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "docs/architecture.md")
    parser.add_argument("--tokens", type=int, default=512)
    arguments = parser.parse_args()
    ids = transformers.AutoTokenizer.from_pretrained(arguments.original).encode(arguments.text.read_text())
    ids = ids[: arguments.tokens]
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(arguments.original, dtype=torch.float32)
        expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
    del reference

    rows = []
    for path in arguments.models:
        with hybridload.load(path, device="cpu") as model:
            ours, threads = divergence(expected, model.logits(ids)), model.plan.threads
        peer = llama_cpp.Llama(str(path), n_ctx=len(ids), logits_all=True, n_threads_batch=threads, verbose=False)
        peer.eval(ids)
        theirs = divergence(expected, peer.scores[: len(ids)])
        rows.append([path.stem, f"{ours:.5f}", f"{theirs:.5f}", f"{ours / theirs:.2f}×"])
    print_table(["Model", "hybridload", "llama.cpp", "Ratio"], rows)


if __name__ == "__main__":
    main()
