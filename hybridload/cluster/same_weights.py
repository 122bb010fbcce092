"""Checks that two machines' copies of a model are the same, from a few pages of each matrix.

A hash of all bytes would have this machine read the others' layers, which may be many times its RAM.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hybridload.architecture.spec import Spec, spec_differences
from hybridload.checkpoint.parts import Parts
from hybridload.errors import ValidationError, listed
from hybridload.formats.file_watch import FileWatch
from hybridload.formats.stored import MappedFile, StoredTensor

_WHOLE = 2**16  # bytes; a tensor up to this size is hashed whole
_SAMPLE, _EVERY = 2**12, 2**22  # of any other, so many bytes are hashed in each run of so many


class Fingerprint(NamedTuple):
    """What one machine computes with: the config, and a hash of each part of its share."""

    spec: Spec
    hashes: Mapping[str, bytes]


def _samples(tensor: StoredTensor) -> Iterator[tuple[int, int]]:
    """The offset in the file, and the size, of each."""
    if tensor.size <= _WHOLE:
        yield tensor.offset, tensor.size
        return
    count = -(-tensor.size // _EVERY)
    for index in range(count):
        yield tensor.offset + tensor.size * (2 * index + 1) // (2 * count), _SAMPLE


def _hash(tensors: list[StoredTensor], scales: list[float]) -> bytes:
    digest = hashlib.sha256(repr([scales, [(each.type.name, each.shape) for each in tensors]]).encode())
    samples = [(each.storage, *sample) for each in tensors for sample in _samples(each)]
    mapped = [(file, offset, size) for file, offset, size in samples if isinstance(file, MappedFile)]
    for file, offset, size in mapped:  # so that the disk reads them side by side, and nothing around them
        file.advise("WILLNEED", offset, size)
    for storage, offset, size in samples:
        digest.update(storage.read(offset, size).data)
    for tensor in tensors:
        if isinstance(tensor.storage, MappedFile):
            tensor.storage.advise("DONTNEED", tensor.offset, tensor.size)
    return digest.digest()


def fingerprint(parts: Parts) -> Fingerprint:
    """Hashes the types, shapes and samples of a share's weights, of their scales, and of their LoRA."""
    hashes = {}
    for_all_layers = [rope.learned for rope in parts.spec.ropes if rope.learned]  # which any machine may read
    with FileWatch(parts.files()).reading():
        for name in dict.fromkeys([*(part.name for part in parts), *for_all_layers]):
            views = parts.views(name)
            loras = [lora for item in range(len(views)) if (lora := parts.loras.get((name, item)))]
            views = [*views, *(view for lora in loras for view in (lora.lora_a, lora.lora_b))]
            tensors = (each for view in views for tensor in view.tensors() for each in (tensor, *tensor.companions))
            hashes[name] = _hash(list(tensors), [lora.scale for lora in loras])
    return Fingerprint(parts.spec, hashes)


def check_same(machine: str, theirs: Fingerprint, ours: Fingerprint) -> None:
    """Raises a ValidationError unless another machine's copy of a share is the same as ours."""
    problems = [
        f"Its config differs from this machine's in {each}" for each in spec_differences(theirs.spec, ours.spec)
    ]
    if names := [name for name in {**ours.hashes, **theirs.hashes} if ours.hashes.get(name) != theirs.hashes.get(name)]:
        problems.append(f"Its weights differ from this machine's in {listed(names, most=3)}.")
    if problems:
        remedy = "Copy the files there again. From the Hub, give both the same `revision`."
        raise ValidationError.of(f"The model's copy on {machine}", [*problems, remedy], machine=machine)
