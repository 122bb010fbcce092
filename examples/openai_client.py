"""Starts a server, and chats with it through the official client: python examples/openai_client.py MODEL"""

import re
import subprocess
import sys

from openai import OpenAI

command = [sys.executable, "-m", "hybridload", "serve", sys.argv[1], "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="", file=sys.stderr)
            if address := re.search(r"^Serving .* at (http://\S+)", line):
                break
        else:
            sys.exit("The server did not start.")

        client = OpenAI(base_url=address[1], api_key="unused")
        chunks = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Why is the sky blue?"}],
            max_tokens=64,
            stream=True,
            stream_options={"include_usage": True},
        )
        for chunk in chunks:
            if chunk.usage:
                print(f"\n({chunk.usage.completion_tokens} tokens)")
            else:
                print(chunk.choices[0].delta.content or "", end="", flush=True)
    finally:
        server.terminate()
