"""Finds the tokenizer of a checkpoint, and lays the tokenizer files of a LoRA adapter over it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hybridload.checkpoint.source import Source
from hybridload.errors import (
    HybridLoadError,
    SourceNotFoundError,
    listed,
)
from hybridload.text import tokenizer_files
from hybridload.text.built_in_templates import with_built_in_template
from hybridload.text.tokenizer import Tokenizer
from hybridload.text.tokenizer_files import VOCABULARY_FILES, TextFolder


def tokenizer_source(places: Sequence[Source | Path]) -> Source | TextFolder | None:
    """The first of some places that has a tokenizer.

    Its files are read into memory, so that they and the working directory may change before it is built.
    """
    for place in places:
        if isinstance(place, Source) and place.format == "gguf":
            if "tokenizer.ggml.tokens" in place.metadata:
                return place
        else:
            path = place.path if isinstance(place, Source) else place
            if folder := TextFolder.at(path if path.is_dir() else path.parent):
                return folder
    return None


def _no_tokenizer(places: Sequence[Source | Path]) -> SourceNotFoundError:
    paths = [place.path if isinstance(place, Source) else place for place in places]
    remedy = "Pass `config` (--config) with the model's folder or Hub id."
    return SourceNotFoundError(f"There is no tokenizer in or beside {listed(paths)}. {remedy}", path=paths[0])


def build_tokenizer(
    source: Source | TextFolder | None, adapter: TextFolder | None, places: Sequence[Source | Path]
) -> Tokenizer:
    """Builds a model's tokenizer, changed by the files beside its adapter. `places` are those that were searched."""
    if isinstance(source, Source):
        base = tokenizer_files.from_gguf(source.metadata, source.path)
        base = with_built_in_template(base, str(source.metadata.get("general.architecture")))
    elif source:
        base = with_built_in_template(tokenizer_files.from_folder(source), source.model_type)
    elif adapter and adapter.vocabulary in adapter:
        return tokenizer_files.from_folder(adapter)
    else:
        raise _no_tokenizer(places)
    return _tuned_tokenizer(adapter, base) if adapter else base


def tokenizer_problem(places: Sequence[Source | Path]) -> str | None:
    """Why there is no usable tokenizer, or None. It only looks, since building one would take far longer."""
    try:
        if isinstance(source := tokenizer_source(places), Source):
            tokenizer_files.check_gguf(source.metadata, source.path)
        elif not source:
            raise _no_tokenizer(places)
    except HybridLoadError as error:
        return str(error)
    return None


def tokenizer_at(place: Source | Path, adapter: Path | None = None) -> Tokenizer:
    """The tokenizer in a folder or a GGUF, changed by the files in an adapter's folder."""
    return build_tokenizer(tokenizer_source([place]), text_beside_adapter(adapter) if adapter else None, [place])


def text_beside_adapter(folder: Path) -> TextFolder:
    """The tokenizer files in an adapter's folder, which may have a chat template and no vocabulary."""
    return TextFolder.at(folder) or TextFolder(folder / VOCABULARY_FILES[0])


def _on_vocabulary_of(base: Tokenizer, folder: TextFolder) -> Tokenizer:
    """The chat templates, special tokens and generation config of a folder without a vocabulary."""
    config = folder.json("tokenizer_config.json")
    named = tokenizer_files.named_tokens(folder.json("special_tokens_map.json") | config)
    needed = dict.fromkeys([*named.values(), *folder.json("added_tokens.json")])
    if lacking := [token for token in needed if base.pipeline.token_to_id(token) is None]:
        raise SourceNotFoundError(
            f"{folder.path} has no tokenizer.json, and its base model lacks the tokens {listed(map(repr, lacking))}. "
            "Save the whole tokenizer beside the adapter.",
            path=folder.vocabulary,
        )
    end_ids, sampling = tokenizer_files.generation_defaults(folder, base.pipeline, named)
    settings = replace(
        base.settings,
        origin=str(folder.path),
        named=base.settings.named | named,
        end_ids=end_ids,
        templates=tokenizer_files.templates_in(folder),
        sampling=sampling,
    )
    return Tokenizer(base.pipeline, settings)


def _tuned_tokenizer(folder: TextFolder, base: Tokenizer) -> Tokenizer:
    """The adapter's vocabulary, chat templates and sampling defaults, or the base's for those that it lacks.

    The end tokens of both count, since a trainer saves the tokenizer but seldom the model's generation config.
    The tokens that the base suppresses stay so, unless the adapter has its own list.
    """
    tuned = tokenizer_files.from_folder(folder) if folder.vocabulary in folder else _on_vocabulary_of(base, folder)
    ours, theirs = tuned.settings, base.settings
    sampling = ours.sampling or theirs.sampling
    for name in theirs.sampling.keys() & {"suppress_tokens", "begin_suppress_tokens"}:
        sampling.setdefault(name, theirs.sampling[name])
    settings = replace(
        ours,
        end_ids=list(dict.fromkeys([*ours.end_ids, *theirs.end_ids])),
        templates=ours.templates or theirs.templates,
        sampling=sampling,
    )
    return Tokenizer(tuned.pipeline, settings)
