"""Asks two questions about one long document, and compares the first one's prefill with llama.cpp's.

    python benchmarks/long_document.py granite-Q4_K_M.gguf --llama-bench llama.cpp/build/bin/llama-bench

Further flags, such as `-fa on --repack 0`, go to llama-bench. Where they list several values, its best result counts.
The document is the start of Python's language reference.
"""

import argparse
import pydoc_data.topics
from pathlib import Path

from measuring import llama_bench, memory, print_table

import hybridload

QUESTIONS = ("What does the assert statement do?", "Which kinds of assignment does the text describe?")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--kv-type", default="F16")
    arguments, peer_flags = parser.parse_known_args()
    with hybridload.load(arguments.model, context=arguments.tokens + 512, kv_type=arguments.kv_type) as model:
        ids = model.tokenizer.encode("\n".join(pydoc_data.topics.topics.values())[: 8 * arguments.tokens])
        document, rows, asked = model.tokenizer.decode(ids[: arguments.tokens]), [], []
        for question in QUESTIONS:
            messages = [{"role": "user", "content": f"{document}\n\n{question}"}]
            asked.append(stats := model.chat(messages, max_new_tokens=32, temperature=0).stats)
            times = f"{stats.prefill_seconds:.2f}", f"{stats.decode_speed:.1f}"
            rows.append((len(asked), stats.prompt_tokens, stats.cached_tokens, *times, memory() // 2**20))
        threads = model.plan.threads
    print_table(("Question", "Prompt tokens", "Cached", "Seconds to first token", "Tokens/s", "Private MiB"), rows)
    first, second = asked
    print(f"The second question takes 1/{first.prefill_seconds / second.prefill_seconds:.0f} of the first's time.")
    print(f"hybridload prefills {first.prefill_speed:.1f} tokens/s.", flush=True)
    if arguments.llama_bench:
        flags = ("-p", first.prompt_tokens, "-n", 0, "-r", 1, "-t", threads, "--no-warmup", *peer_flags)
        theirs = max(each["avg_ts"] for each in llama_bench(arguments.llama_bench, arguments.model, *flags))
        print(f"llama.cpp prefills {theirs:.1f} tokens/s; the ratio is {first.prefill_speed / theirs:.2f}.")


if __name__ == "__main__":
    main()
