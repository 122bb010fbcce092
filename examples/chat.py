"""Streams an answer: python examples/chat.py MODEL"""

import sys

import hybridload

with hybridload.load(sys.argv[1]) as model:
    stream = model.stream([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=64)
    for piece in stream:
        print(piece.text, end="", flush=True)
    print(f"\n[{stream.reply.stop_reason}; {stream.reply.stats.decode_speed:.0f} tokens a second]")
