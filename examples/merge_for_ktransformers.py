"""Merges FP8 or BF16 safetensors with the experts of a GGUF, in the layout that ktransformers reads.

python examples/merge_for_ktransformers.py DeepSeek-V3/ DeepSeek-V3-Q4_K_M.gguf merged/
"""

import sys

import hybridload

safetensors, gguf, destination = sys.argv[1:]

for path in hybridload.convert(safetensors, destination, experts=gguf, format="ktransformers"):
    print(path)
