"""Quantizes a model to a GGUF, and shows what became of each tensor.

python examples/quantize.py HuggingFaceTB/SmolLM2-135M-Instruct smol-Q8_0.gguf
"""

import sys

import hybridload

source, destination = sys.argv[1:]

hybridload.convert(source, destination, type="Q8_0")
with hybridload.open(destination) as checkpoint:
    for name in checkpoint.names("gguf"):
        print(f"{checkpoint[name].type:5} {name} {list(checkpoint[name].shape)}")
