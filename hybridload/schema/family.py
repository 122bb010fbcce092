"""What there is to know about a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hybridload.formats.stored import StoredTensor
from hybridload.schema.blocks import Spec
from hybridload.schema.config import Config
from hybridload.schema.table import Table
from hybridload.schema.tensors import Naming, build_table

Fields = dict[str, Any]
Keys = Mapping[str, tuple[str, type]]  # config field -> its GGUF key, without the architecture, and that key's type


class GgufFields(Config):
    """A GGUF's keys, without the architecture's prefix. Some facts show only in its tensors."""

    def __init__(self, values: Mapping[str, Any], origin: str, tensors: Mapping[str, StoredTensor]) -> None:
        super().__init__(values, origin)
        self.tensors = tensors

    def any_layer_has(self, *names: str) -> bool:
        return any(name.split(".", 2)[-1] in names for name in self.tensors)


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # in config.json; the first is the one we write
    class_name: str  # in transformers
    architecture: str  # in GGUF
    describe: Callable[[Config], Spec]
    defaults: Mapping[str, Any]  # for the fields that a config may leave out, as transformers has them
    naming: Naming = field(default_factory=Naming)
    gguf_keys: Keys = field(default_factory=dict)  # beside the common ones
    # What is more than a renaming: config fields from GGUF keys, and GGUF keys from a config.
    from_gguf: Callable[[GgufFields], Fields] = lambda fields: {}
    to_gguf: Callable[[Config, Spec], Fields] = lambda config, spec: {}
    claims: Callable[[GgufFields], bool] | None = None  # where several families share an architecture
    recognizes: Callable[[Mapping[str, Any]], bool] | None = None  # a config, whatever its model_type
    table: Callable[[Spec, Naming], Table] = build_table
    head_required_in_gguf: bool = False  # llama.cpp wants a copy of a tied head
