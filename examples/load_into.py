"""Fills an ordinary PyTorch model, built on the meta device, from any source: python examples/load_into.py MODEL"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hybridload

with hybridload.open(sys.argv[1]) as checkpoint, torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**checkpoint.config), dtype=torch.bfloat16)

hybridload.load_into(model, sys.argv[1])
print(f"{model.num_parameters():,} trainable parameters in {model.dtype} on {model.device}")
