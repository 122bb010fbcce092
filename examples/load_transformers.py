"""A transformers pipeline over weights that stay packed: python examples/load_transformers.py MODEL"""

import sys

from transformers import pipeline

import hybridload

model = hybridload.load_transformers(sys.argv[1])
tokenizer = hybridload.load_tokenizer(sys.argv[1]).to_transformers()
print(model.get_output_embeddings())

generate = pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
print(generate("The capital of France is", max_new_tokens=20, do_sample=False)[0]["generated_text"])
