"""Changed copies of model files, written by the formats' own libraries."""

import copy
from contextlib import contextmanager
from functools import cache

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

import hybridload
from support.tiny import TinyModel, edit_json


class GgufContents:
    def __init__(self, path=None):
        reader = gguf.GGUFReader(path) if path else None
        fields = [field for field in reader.fields.values() if not field.name.startswith("GGUF.")] if reader else []
        self.keys = {field.name: field.contents() for field in fields}
        self._types = {field.name: field.types for field in fields}
        # name -> (array, type). The array holds packed bytes for the types that numpy lacks.
        self.tensors = {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors} if reader else {}

    @staticmethod
    def cached(path):
        """A copy, of a file that is read only once."""
        return copy.deepcopy(_read_once(path))

    def retype(self, key, value):
        """Sets a key to a value of any type, or removes it."""
        del self.keys[key], self._types[key]
        self.keys |= {} if value is None else {key: value}

    def values(self, name):
        return gguf.dequantize(*self.tensors[name])

    def put(self, name, values, type="F32"):
        stored_type = gguf.GGMLQuantizationType[type]
        self.tensors[name] = gguf.quantize(np.ascontiguousarray(values, np.float32), stored_type), stored_type

    def widen(self):
        """Makes F32 of all but the integers."""
        for name, (data, _) in self.tensors.items():
            if data.dtype != np.int32:
                self.put(name, self.values(name))

    def write(self, path, **splitting):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"], **splitting)
        for key, value in self.keys.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, *self._types.get(key, [gguf.GGUFValueType.get_type(value)]))
        for name, (data, stored_type) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=stored_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


_read_once = cache(GgufContents)


@contextmanager
def edited_gguf(source, destination, **splitting):
    yield (contents := GgufContents(source))
    contents.write(destination, **splitting)


@contextmanager
def edited_safetensors(folder):
    """Yields the tensors of a folder's model.safetensors, and writes them back."""
    yield (tensors := {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()})
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def as_fp8(model, root, block, only=""):
    """Writes root/fp8, and the same values to root/plain. `block` is the rows and columns of a scale."""
    with (
        edited_safetensors(model.copy(root / "fp8")) as packed,
        edited_safetensors(model.copy(root / "plain")) as plain,
    ):
        for name in [name for name in packed if "_proj" in name and name.endswith("weight") and only in name]:
            values = packed[name].float()
            size = [min(limit, length) for limit, length in zip(block, values.shape)]
            scales = torch.nn.functional.max_pool2d(values.abs()[None], size, ceil_mode=True)[0] / 448
            spread = scales.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)[
                : len(values), : values.shape[1]
            ]
            packed[name] = (values / spread).to(torch.float8_e4m3fn)
            packed[name + ("_scale_inv" if block[1] < 1000 else "_scale")] = scales if block[0] < 1000 else scales[0, 0]
            plain[name] = packed[name].float() * spread
    edit_json(root / "fp8/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})


def as_mxfp8(weight):
    """The tensors of a matrix in MXFP8, by the ends of their names, and the values that they stand for."""
    blocks = weight.unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(2, keepdim=True) / 448).log2().ceil()
    codes = (blocks / exponents.exp2()).to(torch.float8_e4m3fn)
    packed = {"weight": codes.flatten(1), "weight_scale_inv": (exponents[..., 0] + 127).to(torch.uint8)}
    return packed, (codes.float() * exponents.exp2()).flatten(1)


def with_weights(model, folder):
    """transformers' logits for a model whose files were changed."""
    reference = type(model.reference).from_pretrained(folder, dtype=torch.float32)
    return TinyModel(folder, reference).logits()


def dequantized(model, path):
    """`model` with the values that `gguf` reads from a quantized file of it. Our converter only renames them."""
    widened, folder = path.with_suffix(".F32.gguf"), path.with_suffix(".F32")
    with edited_gguf(path, widened) as contents:
        contents.widen()
    hybridload.convert(widened, folder, threads=1)
    reference = type(model.reference).from_pretrained(folder, config=model.reference.config, dtype=torch.float32)
    return TinyModel(folder, reference)


def changed(model, folder, keys=(), without=()):
    """A copy of its GGUF. Keys are given without the architecture."""
    contents = GgufContents.cached(model.gguf)
    prefix = contents.keys["general.architecture"]
    for key in [*without, *(key for key, value in dict(keys).items() if isinstance(value, list))]:
        if f"{prefix}.{key}" in contents.keys:
            contents.retype(f"{prefix}.{key}", None)
    contents.keys |= {f"{prefix}.{key}": value for key, value in dict(keys).items()}
    return contents.write(folder / "changed.gguf")
