"""Reads one set of model files into a `Source`: its tensors under their plain names, and its own config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybridload.checkpoint import mlx, ollama_gguf
from hybridload.checkpoint.sentence_modules import dense_headers
from hybridload.errors import HybridLoadError, listed
from hybridload.findings import Finding, Findings
from hybridload.formats import schemes
from hybridload.formats.companions import join_companions
from hybridload.formats.headers import Metadata, read_header
from hybridload.formats.stored import Format, Header, StoredTensor
from hybridload.formats.text_files import read_json
from hybridload.schema.table import Convention, Transform
from hybridload.sources.filesets import FileSet
from hybridload.sources.hub import ADAPTER_CONFIG, HADAMARD_FILE

# What wrappers put before the names of the language model that they hold, in any order and any number of times.
_WRAPPERS = re.compile(r"(?:(?:module|_orig_mod|language_model|text_model|model)\.)*")
_UNWRAPPED = ("model.layers.", "blk.")  # nearly all names begin so, and are spared the pattern
_WITHOUT_MODEL = ("layers.", "embed_tokens.", "norm.")
_BARE_EMBEDDINGS = ("embed.weight", "tok_embeddings.weight")  # DeepSeek's and Mistral's own names have no "model."
_OTHER_MODALITIES = re.compile(
    r"(model\.)?(vision_tower|vision_model|vision_embedder|visual|multi_modal_projector|mm_projector"
    r"|connector|linear_proj|audio_tower|embed_vision|embed_audio|patch_merge_mlp|audio_encoder|speech_embeddings)\."
    r"|vision\.|aligner\.|image_"  # DeepSeek-V4's
    r"|vit_large_projector\."  # Step's
    r"|(vision_encoder|vision_language_adapter|patch_merger|pre_mm_projector_norm)\."  # in Mistral's own names
)
_KINDS = {"adapter": "an adapter", "mmproj": "a vision projector", "imatrix": "an importance matrix"}
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_FILES = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
_HADAMARD_KEYS = "prism.hadamard."


@dataclass(eq=False)
class Source:
    """One set of files with their headers read, and all that is wrong with them."""

    folder: Path
    files: FileSet
    headers: list[Header] = field(default_factory=list)
    stored: dict[str, StoredTensor] = field(default_factory=dict)  # exactly as the files have them
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # scales joined, wrappers' prefixes gone
    other_modalities: dict[str, StoredTensor] = field(default_factory=dict)  # those for images or audio, likewise
    # By name, how the writer laid out those tensors that do not follow their format's usual transform.
    transforms: dict[str, Transform] = field(default_factory=dict)
    is_from_mlx: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)  # the first file's; a GGUF's in llama.cpp's spelling
    config: dict[str, Any] | None = None  # config.json beside files other than GGUF
    findings: Findings = field(default_factory=Findings)

    @property
    def path(self) -> Path:
        return self.folder / self.files.label

    @property
    def label(self) -> str:
        more = len(self.files.names) - 1
        return f"{self.path} (and {more} more)" if more else str(self.path)

    @property
    def format(self) -> Format:
        return self.headers[0].format if self.headers else self.files.format

    @property
    def convention(self) -> Convention:
        return "gguf" if self.format == "gguf" else "hf"

    @property
    def is_sound(self) -> bool:
        """Whether all its files are there and could be read."""
        return not self.findings.problems

    @property
    def other_kind(self) -> str | None:
        """What it is, such as "an adapter", if it is sound but no model."""
        if not self.is_sound:
            return None
        if self.format != "gguf":
            return "an adapter" if any(".lora_" in name for name in self.stored) else None
        if self.metadata.get("general.architecture") == "clip":
            return _KINDS["mmproj"]
        return _KINDS.get(
            str(self.metadata.get("general.type")), None if self.stored else "a vocabulary without weights"
        )

    @property
    def is_adapter(self) -> bool:
        return self.other_kind == _KINDS["adapter"]

    def close(self) -> None:
        for header in self.headers:
            header.file.close()


def _unwrapped(name: str) -> str:
    if name.startswith(_UNWRAPPED):
        return name
    rest = _WRAPPERS.sub("", name, count=1)
    is_in_model = "model" in name.removesuffix(rest).split(".") and not rest.startswith(("mtp.", "lm_head."))
    return f"model.{rest}" if is_in_model else rest


def plain_names(wrapped: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The text model's tensors, without wrappers' prefixes. One keeps its prefix if another has its plain name."""
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in wrapped.items():
        plain = _unwrapped(name)
        tensors[name if plain in wrapped or plain in tensors else plain] = tensor
    if "norm.weight" in tensors and not tensors.keys() & {"model.norm.weight", *_BARE_EMBEDDINGS}:
        tensors = {f"model.{name}" if name.startswith(_WITHOUT_MODEL) else name: each for name, each in tensors.items()}
    return {name: tensor for name, tensor in tensors.items() if not is_for_other_modality(name)}


def other_modalities(wrapped: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors for images or audio, without wrappers' prefixes."""
    return {_WRAPPERS.sub("", name, count=1): each for name, each in wrapped.items() if is_for_other_modality(name)}


def is_for_other_modality(name: str) -> bool:
    """Whether a stored tensor is for images or audio."""
    return not name.startswith(_UNWRAPPED) and bool(_OTHER_MODALITIES.match(_unwrapped(name)))


def _check_split(source: Source) -> None:
    """Checks that the parts of a split GGUF are all there, and of one set. A merged file may keep a count of 0."""
    count, total = source.metadata.get("split.count"), source.metadata.get("split.tensors.count")
    if not isinstance(count, int) or count < 2:
        return
    if count != len(source.headers):
        source.findings.add(
            "problem",
            f"{source.path} is one of {count} parts. Give them their original names, which end like "
            f"-00001-of-{count:05}.gguf, and keep them in one folder.",
        )
    elif total != len(source.stored) or [each.metadata.get("split.no") for each in source.headers] != list(
        range(count)
    ):
        source.findings.add("problem", f"The parts of {source.path} do not belong together. Download them all again.")


def _read_headers(source: Source) -> None:
    if absent := source.files.absent:
        source.findings.add(
            "problem",
            f"{source.folder} lacks {listed(absent)}: {len(absent)} of the model's {len(source.files.names)} files. "
            "Download the rest into that folder.",
        )
    for name in source.files.present:
        try:
            source.headers.append(source.files.remote_headers.get(name) or read_header(source.folder / name))
        except HybridLoadError as error:
            source.findings.add_unreadable(error)
    for header in source.headers:
        if twice := source.stored.keys() & header.tensors.keys():
            other = source.stored[min(twice)].storage.path
            source.findings.add(
                "problem", f"{header.file.path} and {other} both hold {listed(sorted(twice), 2)}. Remove one of them."
            )
        source.stored |= header.tensors
        source.findings += header.findings
    source.metadata = source.headers[0].metadata if source.headers else {}


def _add_dense_modules(source: Source) -> None:
    """An embedding model's Dense modules have files of their own, in which the tensors' names are the same."""
    try:
        for prefix, header in dense_headers(source.path.parent).items():
            source.headers.append(header)
            source.stored |= {prefix + name: tensor for name, tensor in header.tensors.items()}
    except HybridLoadError as error:
        source.findings.add_unreadable(error)


def _check_what_alters_weights(source: Source) -> None:
    """Looks for a Hadamard transform or an adapter. Neither shows in the tensors, and no `config` undoes them."""
    if source.format == "gguf":
        mark = next((key for key in source.metadata if key.startswith(_HADAMARD_KEYS)), None)
    else:
        mark = HADAMARD_FILE if source.path.with_name(HADAMARD_FILE).exists() else None
    if mark:
        source.findings.add("unsupported", hadamard_refusal(source.path, mark))
    if adapter := next((name for name in _ADAPTER_FILES if source.path.with_name(name).exists()), None):
        source.findings.append(adapter_left_out(source.path.with_name(adapter)))


def hadamard_refusal(origin: object, mark: str) -> str:
    """The message for weights that have a Hadamard transform folded in. `mark` is what shows that."""
    return (
        f"{origin} has a Hadamard transform folded into its weights ({mark}), which is not supported. "
        "As a GGUF, it may run with backend='llama.cpp' (--backend llama.cpp)."
    )


def adapter_left_out(path: Path) -> Finding:
    """The warning about an adapter's file beside a model. It holds only if no adapter is applied."""
    text = (
        f"{path} belongs to an adapter, which is not applied: only the weights beside it are used. "
        "Unless they are already merged with it, pass it as `lora` (--lora)."
    )
    return Finding("warning", "adapter_left_out", text)


def _quantization_settings(source: Source) -> schemes.Settings:
    """The source's quantization_config. That of 4-bit tensors is the one beside them, even with `config`."""
    if not schemes.is_four_bit(source.stored):
        return schemes.settings_of(source.config or {}, {})
    files: dict[str, dict[str, Any]] = {}
    for path in map(source.path.with_name, (*schemes.SETTINGS_FILES, "config.json")):
        try:
            files |= {path.name: read_json(path)} if path.exists() else {}
        except HybridLoadError as error:
            source.findings.add_unreadable(error)
    if any(name.endswith((".input_scale", ".input_global_scale")) for name in source.stored):
        source.findings.add(
            "note", f"{source.path} has scales for quantizing activations, which are kept more precise."
        )
    return schemes.settings_of(files.pop("config.json", {}), files)


def read_source(folder: Path, files: FileSet, *, own_config: bool = True) -> Source:
    """Reads the headers of a set of files, and with `own_config` their config.json. What is wrong becomes findings."""
    source = Source(folder, files)
    _read_headers(source)
    if source.format == "gguf":
        if source.is_sound:
            _check_split(source)
    elif own_config and (config_path := source.path.with_name("config.json")).exists():
        try:
            source.config = read_json(config_path)
        except HybridLoadError as error:
            source.findings.add_unreadable(error)
    if source.is_sound and files.index and files.promised != source.stored.keys():
        differing = listed(sorted(files.promised ^ source.stored.keys()), 2)
        source.findings.add(
            "warning", f"{folder / files.index} and the shards disagree about {differing}. The shards are believed."
        )
    if source.is_sound and source.format != "gguf":
        _add_dense_modules(source)
    _check_what_alters_weights(source)
    settings = _quantization_settings(source)
    if scheme := schemes.foreign_scheme(settings, source.stored):
        source.findings.add("problem", schemes.unsupported_scheme(source.path, scheme))
        return source
    if stale := schemes.stale_scheme(settings, source.stored):
        source.findings.add(
            "note", f"The config of {source.path} says {stale}, but its weights are plain, as after a merge."
        )
    tensors = join_companions(source.stored, settings, source.findings)
    source.other_modalities = other_modalities(tensors)
    if isinstance(source.metadata, Metadata):
        source.other_modalities |= {
            name: each for name, each in tensors.items() if name.startswith(ollama_gguf.OTHER_MODALITIES)
        }
        source.metadata, tensors, source.transforms = ollama_gguf.respelled(source.metadata, tensors, source.findings)
    source.tensors = plain_names(tensors)
    if source.format == "safetensors" and mlx.is_writer_of(source.headers, source.tensors):
        source.is_from_mlx = True
        source.tensors, source.transforms = mlx.respelled(source.tensors, source.path, source.findings)
    return source
