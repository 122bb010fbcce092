"""Reads one weight by both of its names, from any format: python examples/read_weights.py MODEL"""

import sys

import hybridload

with hybridload.open(sys.argv[1]) as checkpoint:
    print(f"A {checkpoint.config['model_type']} with {len(checkpoint)} tensors")
    for name in ("lm_head.weight", "output.weight"):
        weight = checkpoint[name]
        print(name, weight.type, weight.shape, f"{weight.raw().size} bytes, first value {weight[0].numpy()[0]:.4f}")
