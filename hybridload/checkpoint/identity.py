"""Finds a model's family and blocks, from config.json or from GGUF metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hybridload.architecture.family import Family, GgufFields
from hybridload.architecture.metadata import config_from_gguf
from hybridload.architecture.pooling import with_pooler
from hybridload.architecture.spec import Spec
from hybridload.architecture.unread_settings import account_for_fields, account_for_keys
from hybridload.blocks.attention import Attention
from hybridload.checkpoint import llama_cpp_advice, mlx, ollama_gguf
from hybridload.checkpoint.sentence_modules import module_fields
from hybridload.checkpoint.source import ADAPTER_WEIGHTS, Source, hadamard_refusal, read_source
from hybridload.errors import UnsupportedError, ValidationError
from hybridload.families import all_families
from hybridload.findings import Finding, Findings
from hybridload.formats import schemes
from hybridload.options import SourceOptions
from hybridload.schema.config import Config
from hybridload.schema.rope import with_overrides
from hybridload.sources.hub import HADAMARD_FILE, Preview

_INHERITED = ("tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id")
_TIED_BY_DEFAULT = ("mistral3", "gemma3", "gemma4", "gemma4_unified")  # wrappers


@dataclass
class Identity:
    """What a config says that a model is: its family and its layers."""

    origin: str  # the file that the config came from
    values: dict[str, Any] = field(default_factory=dict)  # in config.json's spelling
    family: Family | None = None
    spec: Spec | None = None  # None if the family is unknown, or the config has problems
    findings: Findings = field(default_factory=Findings)
    wrapper_ties: bool = False  # a multimodal wrapper ties the head, whatever its text model says

    @property
    def unknown(self) -> str | None:
        """Why there is no family, if there is none."""
        return next((each.text for each in self.findings if each.code == "unknown_family"), None)

    def config(self) -> Config:
        """A new reader of the config's values, with the family's defaults and aliases."""
        if not self.family:
            return Config(self.values, self.origin)
        return Config(self.values, self.origin, self.family.defaults).with_aliases(self.family.aliases)


def _without_family(origin: str, values: dict[str, Any], reason: str) -> Identity:
    return Identity(origin, values, findings=Findings([Finding("unsupported", "unknown_family", reason)]))


def _unknown_family(origin: str, name: object, *, is_gguf: bool) -> str:
    kind, remedy = "architecture" if is_gguf else "model_type", llama_cpp_advice.advice(name, is_gguf=is_gguf)
    known = ", ".join(family.name for family in all_families())
    return f"{origin} has the {kind} {name!r:.80}, which is not supported. The families are: {known}. {remedy}"


def _without_config(path: object) -> str:
    return f"{path} has no config.json beside it. Pass `config` (--config) with the model's folder or Hub id."


def _text_part(config: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(layer := config.get("transformer_layer_config"), dict):  # some draft heads nest their sizes
        return {**config, **layer}
    if not isinstance(text := config.get("text_config"), dict):
        return dict(config)
    if "backbone_hidden_size" in config:  # an assistant, which is more than its text model
        return text | {name: config[name] for name in config if name != "text_config"}
    return {
        "model_type": config.get("model_type"),
        **{name: config[name] for name in _INHERITED if name in config},
        **text,
    }


def _family_of(values: Mapping[str, Any], preferred: Family | None) -> Family | None:
    """The family of a config: by its own test, by model_type, or, as MiniCPM's configs need, by the class's name."""
    if family := next((each for each in all_families() if each.recognizes and each.recognizes(values)), None):
        return family
    if model_type := values.get("model_type"):
        return next((each for each in (preferred, *all_families()) if each and model_type in each.model_types), None)
    return next((family for family in all_families() if values.get("architectures") == [family.class_name]), None)


def from_config(
    config: Mapping[str, Any], origin: str, overrides: Mapping[str, Any] | None = None, *, derived: Family | None = None
) -> Identity:
    """Identifies a model by the contents of its config.json.

    `derived` is the family, if the config is our translation of a GGUF's keys, which are accounted for already.
    """
    overrides, given = overrides or {}, _text_part(config)
    family = _family_of({**given, **overrides}, derived)
    values = with_overrides(family.respell(given) if family else given, overrides)
    identity = Identity(f"{origin}, with its overrides," if overrides else origin, values, family)
    if not identity.family:
        reason = _unknown_family(origin, values.get("model_type"), is_gguf=False)
        return _without_family(identity.origin, values, reason)
    reader = identity.config()
    identity.findings = reader.findings
    spec = with_pooler(reader, identity.family.describe(reader))
    if identity.family.naming.permuted_qk:  # llama.cpp and transformers would pair different values
        blocks = filter(None, (layer.find(Attention) for layer in spec.layers))
        whole = all(2 * len(rope.frequencies) == block.head_dim for block in blocks for rope in block.ropes)
        reader.require(whole, f"rotates only a part of each head, which no {identity.family.name} model does")
    if not derived:
        account_for_fields(reader, identity.family)
    always_valid = {"eos_token_id"} if overrides.get("sparse_config") else {"eos_token_id", "sparse_config"}
    for name in overrides.keys() - reader.asked - given.keys() - always_valid:
        identity.findings.add(
            "problem", f"overrides has {name!r}, which a {identity.family.name} config does not. Check its spelling."
        )
    if "text_config" in config and "tie_word_embeddings" not in overrides:
        identity.wrapper_ties = config.get("tie_word_embeddings", config.get("model_type") in _TIED_BY_DEFAULT) is True
    identity.spec = None if identity.findings.problems else spec
    if values.get("model_type") in identity.family.model_types[1:]:  # the class that we write may have other defaults
        identity.values = values | reader.defaults_used
    if reader.defaults_used:
        used = ", ".join(f"{name} = {value}" for name, value in reader.defaults_used.items())
        identity.findings.add("note", f"{origin} leaves out some fields, so their defaults are used: {used}.")
    return identity


def from_config_file(config: Mapping[str, Any], path: Path, overrides: Mapping[str, Any] | None = None) -> Identity:
    """Identifies a model by the config.json at a path, and by the files around it that make it embed texts."""
    family = _family_of(_text_part(config), None)
    fields, findings = module_fields(path.parent, config, is_encoder=bool(family and family.is_encoder))
    if isinstance(text := config.get("text_config"), dict):
        fields = {"text_config": text | fields}
    identity = from_config({**config, **fields}, str(path), overrides)
    identity.findings += findings
    return replace(identity, spec=None) if findings.problems else identity


def from_metadata(fields: GgufFields, architecture: object, overrides: Mapping[str, Any] | None = None) -> Identity:
    """Identifies a model by a GGUF's metadata, which is first translated into a config."""
    families = [family for family in all_families() if family.architecture == architecture]
    claims = [(family, family.claims) for family in families]
    claims += [(family, family.also_claims.get(str(architecture))) for family in all_families()]
    claiming = [family for family, claim in claims if claim and claim(fields)]
    if not (candidates := claiming or [family for family in families if not family.claims]):
        return _without_family(
            fields.origin, {"model_type": architecture}, _unknown_family(fields.origin, architecture, is_gguf=True)
        )
    values = config_from_gguf(candidates[0], fields)
    account_for_keys(fields, candidates[0])
    if fields.findings.problems:
        identity = Identity(fields.origin, values, candidates[0])
    else:
        identity = from_config(values, fields.origin, overrides, derived=candidates[0])
    identity.findings += fields.findings
    return identity


def identify(source: Source, overrides: Mapping[str, Any] | None = None) -> Identity:
    """Identifies the model of a source, by its GGUF metadata or by the config.json beside it."""
    if source.format == "gguf" and source.headers:
        metadata, architecture = source.metadata, source.metadata.get("general.architecture")
        prefix = f"{architecture}."
        keys = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
        identity = from_metadata(GgufFields(keys, str(source.path), source.tensors), architecture, overrides)
        for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
            identity.values.setdefault(f"{name}_token_id", metadata.get(f"tokenizer.ggml.{key}_token_id"))
        return identity
    if source.config is not None:
        return from_config_file(source.config, source.path.with_name("config.json"), overrides)
    return _without_family(str(source.path), {}, _without_config(source.path))


def vet_weights(preview: Preview) -> None:
    """Refuses, before they are downloaded, weights that could not be run with any config."""
    origin, names = preview.origin, preview.tensor_names
    settings = schemes.settings_of(preview.config or {}, preview.settings_files)
    # A merge may keep the quantization_config of its base, so only the tensors can tell.
    if names and (scheme := schemes.foreign_scheme(settings, names) or schemes.integer_scheme(settings, names)):
        raise UnsupportedError(schemes.unsupported_scheme(origin, scheme), path=origin)
    if preview.has_hadamard_file:
        raise UnsupportedError(hadamard_refusal(origin, HADAMARD_FILE), path=origin)
    if preview.architecture and not ollama_gguf.is_known(preview.architecture):
        raise UnsupportedError(_unknown_family(origin, preview.architecture, is_gguf=True), path=origin)


def vet(preview: Preview, options: SourceOptions) -> None:
    """Refuses, before its weights are downloaded, a model that could not run."""
    origin, has_own_config = preview.origin, options.config is None
    if origin.endswith(ADAPTER_WEIGHTS):  # its base is vetted in turn
        return
    config = preview.config if has_own_config else None
    vet_weights(preview if schemes.is_four_bit(preview.tensor_names) else replace(preview, config=config))
    if config is not None:
        identity = from_config(config, f"{origin.rpartition('/')[0]}/config.json", options.overrides)
        if identity.unknown:
            raise UnsupportedError(identity.unknown, path=identity.origin)
        if problems := identity.findings.refusals:
            raise ValidationError.of(origin, problems, path=origin)
        names = preview.tensor_names
        if identity.spec and mlx.has_stacks(names) and (problem := mlx.open_layout(origin, names, identity.spec)):
            raise UnsupportedError(problem, path=origin)
    elif preview.gguf_files and has_own_config:
        source = read_source(Path(origin.removesuffix(preview.gguf_files.label)), preview.gguf_files)
        if refusals := identify(source, options.overrides).findings.texts("unsupported"):
            raise ValidationError.of(origin, refusals, path=origin)
    elif preview.format != "gguf" and has_own_config and options.experts is None and not options.overlay:
        raise UnsupportedError(_without_config(origin), path=origin)
