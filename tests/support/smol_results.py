"""What SmolLM2 gives, in a form that two systems can compare."""

import hashlib

import hybridload

QUESTION = "Answer in one sentence: what is the capital of France, and what is a crème brûlée?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def real_results(folder, gguf):
    """Converts the model in a folder to `gguf`, and chats with both."""
    hybridload.convert(folder, gguf, type="Q8_0")
    chat = [{"role": "user", "content": QUESTION}]
    results = {"converted": hashlib.sha256(gguf.read_bytes()).hexdigest()}
    for name, path in {"BF16": folder, "Q8_0": gguf}.items():
        with hybridload.load(path, device="cpu") as model:
            replies = {
                "greedy": model.chat(chat, temperature=0, max_new_tokens=32),
                "sampled": model.chat(chat, temperature=0.8, seed=1, max_new_tokens=32),
                "JSON": model.chat(chat, temperature=0, schema=SCHEMA, max_new_tokens=16),
            }
        results |= {f"{name}, {kind}": [reply.text, list(reply.token_ids)] for kind, reply in replies.items()}
    return results
