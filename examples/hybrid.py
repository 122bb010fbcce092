"""Runs one file's attention over another's experts: python examples/hybrid.py MODEL QUANTIZED_COPY"""

import sys

import hybridload

with hybridload.load(sys.argv[1], experts=sys.argv[2]) as model:
    print(model.plan)
    for name in ("blk.1.attn_output.weight", "blk.1.ffn_down_exps.weight"):
        print(f"{name} is {model.checkpoint[name].type}, from {model.checkpoint[name].files[0].name}")
    print(model.chat([{"role": "user", "content": "Name three rivers."}], max_new_tokens=48).text)
