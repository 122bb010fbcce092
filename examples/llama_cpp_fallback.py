"""Runs a GGUF of any family that llama.cpp knows: python examples/llama_cpp_fallback.py MODEL.gguf"""

import sys

import hybridload

with hybridload.load(sys.argv[1], backend="llama.cpp") as model:
    print(model.plan)
    print(model.chat([{"role": "user", "content": "Why is the sky blue?"}], max_new_tokens=64).text)
