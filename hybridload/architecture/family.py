"""A family of models: how its config describes a model, and how both formats spell it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hybridload.architecture.mtp_spec import MtpSpec
from hybridload.architecture.spec import ImageInputs, Spec
from hybridload.architecture.tensors import build_table
from hybridload.formats import limits
from hybridload.formats.stored import StoredTensor
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table
from hybridload.text.hf_tokenizers import TokenizerPipeline

Fields = dict[str, Any]  # config fields or GGUF keys
Keys = Mapping[str, tuple[str, type]]  # config field -> its GGUF key, without the architecture, and that key's type


_PER_LAYER = ("head_count", "head_count_kv", "feed_forward_length", "expert_used_count")


def _one_for_all_layers(key: str, value: Any) -> Any:
    """Turns a size that is listed layer by layer into one. A list of different sizes stays, to be refused."""
    uniform = key.endswith(_PER_LAYER) and isinstance(value, list) and value and value.count(value[0]) == len(value)
    return value[0] if uniform else value


class GgufFields(Config):
    """A GGUF's keys, without the architecture's prefix, and its tensors, which alone show some facts."""

    WITHOUT_SUPPORT = "Try backend='llama.cpp' (--backend llama.cpp)."

    def __init__(self, values: Mapping[str, Any], origin: str, tensors: Mapping[str, StoredTensor]) -> None:
        super().__init__({key: _one_for_all_layers(key, value) for key, value in values.items()}, origin)
        self.tensors = tensors

    def without_tensor(self, name: str) -> "GgufFields":
        """The same keys, for a reader that would mistake that tensor. What it asks for and finds counts here."""
        twin = copy.copy(self)
        twin.tensors = {each: tensor for each, tensor in self.tensors.items() if each != name}
        return twin

    def any_layer_has(self, *names: str) -> bool:
        """Tells whether some layer has a tensor of one of these names."""
        return any(name.split(".", 2)[-1] in names for name in self.tensors)

    def layer_count(self) -> int:
        """Reads the number of layers, without the MTP layers."""
        return self.integer("block_count", most=limits.LAYERS) - self.integer("nextn_predict_layers", 0, least=0)

    def by_layer(self, key: str) -> list[int]:
        """Reads a size for each layer, and at least one. It may be 0, and may be given once for all."""
        count = max(self.layer_count(), 1)
        if not isinstance(self.get(key), list):
            return [self.integer(key, least=0)] * count
        sizes = self.items(key, int)
        self.require(len(sizes) >= count, f"has {count} layers, but {len(sizes)} values of {key}")
        return (sizes + [1] * count)[:count]

    def numbers_by_layer(self, key: str, default: float = 0.0) -> list[Any]:
        """Reads a setting that is listed for each layer or given once for all, unchecked."""
        value, count = self.get(key, default), self.layer_count()
        return value[:count] if isinstance(value, list) else [value] * count

    def mlp_layer_types(self) -> list[str]:
        """Tells by the tensors whether each layer is "dense" or "sparse"."""
        layers = range(self.layer_count())
        return ["dense" if f"blk.{layer}.ffn_down.weight" in self.tensors else "sparse" for layer in layers]

    def implied_head_width(self) -> int:
        """The width of a head where no key states it."""
        return self.integer("embedding_length") // max(*self.by_layer("attention.head_count"), 1)

    def report_guess(self, text: str, *, is_known_release: bool = False) -> None:
        """Says what stands in for an absent key: a note if the file has a known release's shape, else a warning."""
        if is_known_release:
            self.note(text)
        else:
            self.warn(f"{text} To be sure, pass `config` (--config) with the original's folder or Hub id.")


@dataclass(frozen=True, kw_only=True)
class Family:
    """Models that share an architecture. docs/families.md shows how to add one."""

    name: str
    model_types: tuple[str, ...]  # in config.json; the first is the one we write
    class_name: str  # in transformers
    architecture: str  # in GGUF
    describe: Callable[[Config], Spec]  # a GGUF's keys are first turned into a config
    defaults: Mapping[str, Any]  # for the fields that a config may leave out, as transformers has them
    naming: Naming = field(default_factory=Naming)
    aliases: Mapping[str, str] = field(default_factory=dict)  # usual config fields, and its own names for them
    # Rewrites a release's config as transformers saves it, where aliases cannot. The values are not checked yet.
    respell: Callable[[Mapping[str, Any]], Fields] = dict
    gguf_keys: Keys = field(default_factory=dict)  # beside the common ones in metadata.py
    # What the readers leave unread because it cannot change the result, beside the common ones in unread_settings.py.
    harmless_fields: tuple[str, ...] = ()
    harmless_keys: tuple[str, ...] = ()
    rope_fields: tuple[str, ...] = ()  # its own, in a config's RoPE block
    # What is more than a renaming: config fields from GGUF keys, and GGUF keys from a config (None drops one).
    from_gguf: Callable[[GgufFields], Fields] = lambda fields: {}
    to_gguf: Callable[[Config, Spec], Fields] = lambda config, spec: {}
    to_config: Callable[[Fields], Fields] = lambda values: values  # nests the fields, as transformers wants them
    # Config fields that follow from the tokenizer where a config leaves them out. `describe` must do without them too.
    from_tokenizer: Mapping[str, Callable[[TokenizerPipeline], Any]] = field(default_factory=dict)
    # Whether a GGUF of an architecture that several families share is of this one. A family without it gets the rest.
    claims: Callable[[GgufFields], bool] | None = None
    # Architectures that are not its own, and which of their files hold a model of this family.
    also_claims: Mapping[str, Callable[[GgufFields], bool]] = field(default_factory=dict)
    recognizes: Callable[[Mapping[str, Any]], bool] | None = None  # a config, whatever its model_type
    table: Callable[[Spec, Naming], Table] = build_table  # for more than a `Naming` can say
    images: Callable[[Config], ImageInputs] = lambda config: ImageInputs()  # if it comes with a vision tower
    mtp: MtpSpec | None = None  # its multi-token prediction layer, which a checkpoint may lack
    has_assistant: bool = False  # which is a model of its own, and takes that layer's place
    # What an Eagle3 head for such a model multiplies the model's hidden states by, and its own residuals.
    eagle_scales: Callable[[Spec], tuple[float, float]] = lambda spec: (1.0, 1.0)
    is_encoder: bool = False  # it only ever embeds or reranks, as BERT does
    head_required_in_gguf: bool = False  # llama.cpp wants a copy of a tied head
    wrapper_type: str | None = None  # the model_type of its multimodal model, if transformers has no other class for it
    is_nested_in_wrapper: bool = True  # there, the names of its tensors begin with "model.language_model."

    def resembles(self, other: "Family") -> bool:
        """Whether one model may count as either, depending on its files."""
        ours, theirs = ({each.architecture, *each.also_claims} for each in (self, other))
        return bool(ours & theirs) or self.class_name == other.class_name
