"""The time that `hybridload.open` takes: on a GGUF beside the `gguf` package, and on very many tensors.

python benchmarks/opening.py MODEL.gguf
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
from measuring import interleaved, print_table, seconds
from shapes import CONFIGS, entries_of

import hybridload
from hybridload.checkpoint.identity import from_config

IN_A_NEW_PROCESS = """
import sys, hybridload
from measuring import memory, seconds
before = memory("VmHWM")
print(seconds(lambda: hybridload.open(sys.argv[1])), memory("VmHWM") - before)
"""


def write_sparse_fp8(folder: Path, config: dict, shards: int) -> int:
    """Real headers over holes. Returns the number of tensors."""
    tensors = []
    for entry in entries_of(from_config(config, "config"), "hf"):
        for name in entry.names():
            if "_proj" in name:
                scales = [math.ceil(size / 128) for size in entry.shape]
                tensors += [(name, "F8_E4M3", 1, entry.shape), (f"{name}_scale_inv", "F32", 4, scales)]
            else:
                tensors.append((name, "BF16", 2, entry.shape))
    weight_map = {}
    for number in range(shards):
        header, end, file = {}, 0, f"model-{number + 1:05}-of-{shards:06}.safetensors"
        for name, dtype, width, shape in tensors[
            len(tensors) * number // shards : len(tensors) * (number + 1) // shards
        ]:
            header[name] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [end, end := end + width * math.prod(shape)],
            }
            weight_map[name] = file
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as stream:
            stream.truncate(stream.write(len(text).to_bytes(8, "little") + text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    return len(tensors)


def main() -> None:
    path = sys.argv[1]
    readers = {"hybridload.open": hybridload.open, "gguf.GGUFReader": gguf.GGUFReader}
    ours, theirs = interleaved({n: lambda r=r: seconds(lambda: r(path)) for n, r in readers.items()}, 3).values()
    print(f"hybridload.open takes {1000 * ours:.0f} ms, and gguf.GGUFReader {theirs:.2f} s: 1/{theirs / ours:.0f}.\n")

    rows = []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            count = write_sparse_fp8(
                Path(folder), CONFIGS["deepseek-v3"] | {"n_routed_experts": 256 * times}, 163 * times
            )
            command = [sys.executable, "-c", IN_A_NEW_PROCESS, folder]
            runs = [subprocess.check_output(command, cwd=Path(__file__).parent).split() for _ in range(3)]
            time, size = sorted((float(time), int(size)) for time, size in runs)[1]
            rows.append([f"{163 * times:,}", f"{count:,}", f"{time:.2f} s", f"{size / 2**20:.0f} MiB"])
    print_table(["Shards", "Tensors", "Open and validate", "Memory"], rows)


if __name__ == "__main__":
    main()
