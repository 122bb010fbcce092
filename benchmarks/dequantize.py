"""`Weight.numpy()` beside `gguf.dequantize`, on one thread, for every type that `gguf` knows.

python benchmarks/dequantize.py
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np
from measuring import interleaved, print_table, seconds

import hybridload

SHAPE = (1024, 4096)


def main() -> None:
    types = [gguf.GGMLQuantizationType.F16, *gguf.quants._type_traits]
    rows, generator = [], np.random.default_rng(0)
    # Bytes in this range make ordinary numbers of every kind of scale.
    stored = {each: generator.integers(32, 64, gguf.quant_shape_to_byte_shape(SHAPE, each), np.uint8) for each in types}
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "types.gguf"), "samples")
        for kind, data in stored.items():
            writer.add_tensor(kind.name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        with hybridload.open(path) as checkpoint:
            for kind, data in stored.items():
                contenders = {
                    "ours": lambda kind=kind: seconds(checkpoint[kind.name].numpy),
                    "theirs": lambda kind=kind, data=data: seconds(lambda: gguf.dequantize(data, kind)),
                }
                ours, theirs = (SHAPE[0] * SHAPE[1] / time / 1e9 for time in interleaved(contenders, 7).values())
                rows.append([kind.name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.1f}×"])
    print_table(["Type", "hybridload, G weights/s", "gguf", "Ratio"], rows)


if __name__ == "__main__":
    main()
