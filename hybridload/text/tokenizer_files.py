"""Loads a tokenizer from GGUF metadata, or from the files of a Hugging Face folder."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hybridload.errors import FormatError, HybridLoadError, UnsupportedError, printable
from hybridload.formats import limits
from hybridload.formats.diagnosis import download_again, impostor
from hybridload.formats.text_files import as_utf8, check_json_depth, decode_text, parse_json, read_stored
from hybridload.text.encoder_vocabularies import EncoderVocabulary, unigram_vocabulary, word_piece_vocabulary
from hybridload.text.generation_config import SamplingDefaults, end_ids_in, sampling_of_folder, sampling_of_gguf
from hybridload.text.hf_tokenizers import (
    TOKEN_FLAGS,
    AddedToken,
    NewerFormatError,
    TokenizerPipeline,
    library_version,
    serialized,
)
from hybridload.text.tokenizer import TextSettings, Tokenizer
from hybridload.text.vocabulary import (
    RULE_NAMED,
    Kind,
    Vocabulary,
    sentencepiece_vocabulary,
    tekken_vocabulary,
    tiktoken_vocabulary,
)

log = logging.getLogger(__name__)

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "tekken.json")  # the first one found is used
_SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "config.json",
)
NAMED_TOKEN_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
TEMPLATE_KEY = "tokenizer.chat_template"
# This token marks Gemma 4's vocabulary. Without <bos> that model only repeats itself, yet its instruct releases, some
# copies of its base models and its first GGUFs leave <bos> to the chat template. It is always added, as in llama.cpp.
_GEMMA4_TURN = "<|turn>"
END_IDS_KEY = "hybridload.eos_token_ids"  # GGUF's own keys hold one id each
_USE_CONFIG = "Pass `config` (--config) with the original model's folder or Hub id, to take the tokenizer from there."


class TextFolder:
    """A folder's tokenizer files and chat templates, read into memory at once.

    So it outlives the files and the working directory. A file that could not be read raises when it is asked for.
    """

    def __init__(self, vocabulary: Path) -> None:
        self.vocabulary, self.path = vocabulary, vocabulary.parent
        self.further_templates = sorted(self.path.glob("additional_chat_templates/*.jinja"))
        self._contents: dict[Path, bytes | HybridLoadError] = {}
        for path in (vocabulary, *(self.path / name for name in _SETTINGS_FILES), *self.further_templates):
            if path.exists():
                try:
                    self._contents[path] = read_stored(path)
                except HybridLoadError as error:
                    self._contents[path] = error
            elif path.is_symlink():
                log.warning("%s links to a file that is not there, and is left out.", printable(str(path)))

    @classmethod
    def at(cls, folder: Path) -> "TextFolder | None":
        """Reads a folder, or gives None if it has no vocabulary."""
        paths = (folder / name for name in VOCABULARY_FILES)
        return next((cls(path) for path in paths if path.exists()), None)

    def __contains__(self, path: Path) -> bool:
        return path in self._contents

    def data(self, path: Path) -> bytes:
        """Gives a file's bytes."""
        if isinstance(found := self._contents[path], HybridLoadError):
            raise found
        return found

    def text(self, path: Path) -> str:
        """Gives a file's text."""
        return decode_text(self.data(path), path)

    def json(self, name: str) -> dict[str, Any]:
        """Parses a file, or gives an empty object if there is none."""
        path = self.path / name
        return parse_json(self.data(path), path) if path in self else {}

    @property
    def model_type(self) -> str:
        """That of the model in this folder, or an empty text. A tokenizer needs no sound config.json."""
        try:
            return str(self.json("config.json").get("model_type", ""))
        except HybridLoadError:
            return ""


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turns any error into one that blames the file. Calls to a library first rule it out, with `blaming_library`."""
    try:
        yield
    except HybridLoadError:
        raise
    except NewerFormatError as error:
        raise UnsupportedError(
            f"{path} is in format {error}, which tokenizers {library_version()} cannot read. Use a GGUF of this model, "
            "or, in an environment without transformers, run: pip install --upgrade tokenizers",
            path=path,
        ) from error
    except BaseException as error:  # `tokenizers` raises bare Exceptions, and its panics are not even those
        if isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
            raise
        raise FormatError.at(
            path, f"holds a tokenizer that cannot be built ({error}). {download_again(path)}"
        ) from error


def ids_in(value: Any) -> list[int]:
    """Keeps the token ids among one value or a list."""
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int and each >= 0]


def gguf_vocabulary(metadata: Mapping[str, Any], path: Path) -> Vocabulary:
    """Reads a GGUF's tokens, and how text is split into them."""

    def key(name: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}", default)

    tokens = key("tokens")
    kinds = key("token_type") or [Kind.NORMAL] * len(tokens)
    if len(kinds) != len(tokens):
        raise ValueError("its tokens and their types differ in number")
    if (model := key("model")) == "llama":
        is_phi3 = metadata.get("general.architecture") == "phi3"
        return Vocabulary(
            tokens,
            kinds,
            scores=key("scores", ()),
            space_prefix=key("add_space_prefix", True),
            strips_after_added=is_phi3,
        )
    if model in ("bert", "t5"):
        return (word_piece_vocabulary if model == "bert" else unigram_vocabulary)(key, tokens, kinds)
    if model == "gemma4":  # SentencePiece's steps, with listed merges
        return Vocabulary(tokens, kinds, merges=key("merges", ()), space_prefix=key("add_space_prefix", False))
    if model != "gpt2":
        raise UnsupportedError(
            f"{path} has a tokenizer of the kind {model!r}, which is not supported. {_USE_CONFIG}", path=path
        )
    if not (rule := RULE_NAMED.get(name := key("pre"))):
        problem = f"the unknown pre-tokenizer {name!r}" if name else "no pre-tokenizer's name"
        raise UnsupportedError(
            f"{path} has {problem}, so its way of splitting text is unknown. {_USE_CONFIG}", path=path, pre=name
        )
    return Vocabulary(tokens, kinds, rule, key("merges", ()), composes=key("normalizer.nfc", rule.composes))


def gguf_settings(metadata: Mapping[str, Any], path: Path, vocabulary: Vocabulary, adds_bos: bool) -> TextSettings:
    """Reads a GGUF's special tokens, chat templates and sampling defaults."""
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if metadata.get("tokenizer.ggml.model") == "llama" else {}

    def ids(*names: str) -> list[int]:
        found = [metadata.get(f"tokenizer.ggml.{name}_token_id", defaults.get(name)) for name in names]
        return [each for each in ids_in(found) if each < len(vocabulary.tokens)]

    is_gemma4 = metadata.get("tokenizer.ggml.model") == "gemma4" or _GEMMA4_TURN in vocabulary.tokens
    templates = {
        key[len(TEMPLATE_KEY) + 1 :] or "default": key for key in metadata if f"{key}.".startswith(f"{TEMPLATE_KEY}.")
    }
    before = ids("bos") if is_gemma4 or metadata.get("tokenizer.ggml.add_bos_token", adds_bos) else ()
    after = ids("eos") if metadata.get("tokenizer.ggml.add_eos_token") else ()
    if isinstance(vocabulary, EncoderVocabulary):
        before, after = [vocabulary.start], [vocabulary.separator]
    return TextSettings(
        origin=str(path),
        named={name: vocabulary.tokens[each] for name, key in NAMED_TOKEN_KEYS.items() for each in ids(key)},
        before=before,
        after=after,
        end_ids=ids("eos", "eot", "eom") + ids_in(metadata.get(END_IDS_KEY)),
        unused_ids=vocabulary.ids_of(Kind.UNUSED),
        templates={name: str(metadata[key]) for name, key in templates.items()},
        sampling=sampling_of_gguf(metadata, str(path)),
    )


def check_gguf(metadata: Mapping[str, Any], path: Path) -> None:
    """Raises if a GGUF's tokenizer is of a kind that cannot be built, without building it."""
    with _blaming(path):
        gguf_vocabulary(metadata, path)


def from_gguf(metadata: Mapping[str, Any], path: Path) -> Tokenizer:
    """Builds the tokenizer that a GGUF's metadata describe."""
    with _blaming(path):
        vocabulary = gguf_vocabulary(metadata, path)
        adds_bos = not vocabulary.rule or vocabulary.rule.adds_bos
        pipeline = TokenizerPipeline(vocabulary.document(), remake=lambda: gguf_vocabulary(metadata, path).document())
        return Tokenizer(pipeline, gguf_settings(metadata, path, vocabulary, adds_bos))


def _json_bytes(data: bytes, path: Path) -> bytes:
    """The file in UTF-8, if it begins like a JSON object."""
    data = as_utf8(data, path)
    if not data[:1024].lstrip().startswith(b"{"):
        raise impostor(path, data[:1024], "JSON")
    return data


def _check_ids(data: bytes) -> None:
    """Refuses huge ids. tokenizers 1.x allocates for every id up to the largest, and aborts if it cannot."""
    if not re.search(rb":\s*\d{8}", data):  # spares nearly every file a second parse
        return
    document = json.loads(data)
    vocabulary, added = document["model"]["vocab"], document.get("added_tokens") or []
    ids = [*(vocabulary.values() if isinstance(vocabulary, dict) else ()), *(token["id"] for token in added)]
    if (largest := max(ids, default=0)) >= limits.TOKENS:
        raise ValueError(f"it has the id {largest:,}, and ids must be below {limits.TOKENS:,}")


def _added_token(entry: Mapping[str, Any]) -> AddedToken:
    if not isinstance(content := entry["content"], str):
        raise ValueError(f"the added token {content!r:.80} is not text")
    return AddedToken(content, **{flag: bool(entry.get(flag)) for flag in TOKEN_FLAGS})


def _listed_vocabulary(folder: TextFolder) -> Vocabulary:
    path = folder.vocabulary
    if path.name == "tekken.json":
        return tekken_vocabulary(folder.json(path.name))
    if path.name == "tiktoken.model":
        return tiktoken_vocabulary(folder.text(path))
    return sentencepiece_vocabulary(folder.data(path), path)


def _pipeline_from(folder: TextFolder, entries: Mapping[int, Mapping[str, Any]]) -> TokenizerPipeline:
    added = {index: _added_token(entry) for index, entry in entries.items()}
    if (path := folder.vocabulary).name == "tokenizer.json":
        data = _json_bytes(folder.data(path), path)
        check_json_depth(data, path)
        _check_ids(data)
        return TokenizerPipeline(data, added)
    vocabulary = _listed_vocabulary(folder)
    for index in range(len(vocabulary.tokens), min(max(added, default=0) + 1, 2**21)):
        vocabulary.tokens.append(added[index].content if index in added else f"<|reserved_token_{index}|>")
        vocabulary.kinds.append(Kind.UNUSED)
    return TokenizerPipeline(serialized(vocabulary.document()), added)


def templates_in(folder: TextFolder) -> dict[str, str]:
    """A folder's chat templates, by name."""
    name = "tokenizer_config.json"
    if not folder.json(name).get("chat_template"):
        name = "chat_template.json"
    found = folder.json(name).get("chat_template") or []
    with _blaming(folder.path / name):
        templates = {"default": found} if isinstance(found, str) else {each["name"]: each["template"] for each in found}
    files = {path.stem: path for path in folder.further_templates} | {"default": folder.path / "chat_template.jinja"}
    return templates | {name: folder.text(path) for name, path in files.items() if path in folder}


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of each token that a tokenizer's config names, such as "bos_token"."""
    entries = {name: value for name, value in config.items() if name.endswith("_token")}
    contents = {name: value["content"] if isinstance(value, dict) else value for name, value in entries.items()}
    return {name: content for name, content in contents.items() if isinstance(content, str)}


def _surrounding_ids(
    pipeline: TokenizerPipeline, config: Mapping[str, Any], named: Mapping[str, str]
) -> list[list[int]]:
    """The ids before and after a text: as the config says, or else as the pipeline does."""
    bare, whole = pipeline.encode("a"), pipeline.encode("a", add_special_tokens=True)
    start = whole.index(bare[0]) if bare else len(whole)
    sides = {"bos": whole[:start], "eos": whole[start + len(bare) :]}
    for side in sides:
        if isinstance(wanted := config.get(f"add_{side}_token"), bool) and wanted != bool(sides[side]):
            sides[side] = ids_in(pipeline.token_to_id(named.get(f"{side}_token", ""))) if wanted else []
    return list(sides.values())


def generation_defaults(
    folder: TextFolder, pipeline: TokenizerPipeline, named: Mapping[str, str]
) -> tuple[list[int], SamplingDefaults]:
    """The tokens that end a reply and the sampling defaults, by a folder's `eos_token` and generation config."""
    config, path = folder.json("generation_config.json"), folder.path / "generation_config.json"
    end_ids = ids_in(pipeline.token_to_id(named.get("eos_token", "")))
    return end_ids + end_ids_in(config.get("eos_token_id"), path, pipeline.size), sampling_of_folder(config, str(path))


def from_folder(folder: TextFolder) -> Tokenizer:
    """Builds the tokenizer of a Hugging Face folder."""
    config = {name: value for name, value in folder.json("tokenizer_config.json").items() if value is not None}
    config = folder.json("special_tokens_map.json") | config
    with _blaming(folder.vocabulary):
        added = {index: {"content": text} for text, index in folder.json("added_tokens.json").items()}
        added |= {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
        pipeline = _pipeline_from(folder, added)
        named = named_tokens(config)
        if folder.vocabulary.name in ("tokenizer.model", "tekken.json"):
            config.setdefault("add_bos_token", True)
            named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | named
        if pipeline.token_to_id(_GEMMA4_TURN) is not None:
            config["add_bos_token"] = True
        before, after = _surrounding_ids(pipeline, config, named)
        (end_ids, sampling), templates = generation_defaults(folder, pipeline, named), templates_in(folder)
        settings = TextSettings(str(folder.path), named, before, after, end_ids, (), templates, sampling)
        return Tokenizer(pipeline, settings)
