"""Describes a tokenizer in GGUF's keys."""

import json
import random
import tempfile
import unicodedata
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import models

from hybridload.errors import OptionError, UnsupportedError, listed
from hybridload.text.loading import END_IDS_KEY, NAMED_TOKEN_KEYS, SAMPLING_KEYS, TEMPLATE_KEY, sentencepiece_vocabulary
from hybridload.text.split_rules import RULE_NAMED, RULES
from hybridload.text.tokenizer import Tokenizer
from hybridload.text.vocabulary import SPACE, Kind

# Something of every class that some rule treats in a way of its own.
_INGREDIENTS = (
    "word|Word|WORD|camelCase|'s|'LL|é|e\u0301|Ёж|नमस्ते|中文|かな|한글|ᲐᲑ|ა|"
    "1|23|4567|٣|½|.|,!|$|+=|/|_|（|。|😀| | |  |\t|\n|\r\n|\u00a0"
)
_NORMALIZED_PROBE = "Word é e\u0301 \ufb01 \uff12\u2026"
_KEEP_SAFETENSORS = "Keep the model as safetensors; `quant` quantizes those while loading."


@cache
def _probes() -> list[str]:
    generator = random.Random(0)
    return ["".join(generator.choices(_INGREDIENTS.split("|"), k=12)) for _ in range(400)]


def split_rule_of(tokenizer: Tokenizer, whole_words_first: bool) -> str:
    """The known rule that cuts text as this tokenizer does. Its vocabulary plays no part."""
    own = tokenizer._pipeline.pre_tokenizer

    def cuts_alike(other: Any) -> bool:
        return own is not None and all(own.pre_tokenize_str(text) == other.pre_tokenize_str(text) for text in _probes())

    alike = [rule for rule in RULES if cuts_alike(rule.pre_tokenizer())]
    if not alike:
        raise UnsupportedError(
            f"The tokenizer of {tokenizer._settings.origin} splits text by a rule that hybridload does not know. If "
            "llama.cpp does, name it with `pre_tokenizer` (--pre-tokenizer). "
            f"The known ones are: {listed(RULE_NAMED, len(RULE_NAMED))}.",
            path=tokenizer._settings.origin,
        )
    adds_bos = bool(tokenizer._settings.before)
    best = max(alike, key=lambda rule: (rule.whole_words_first == whole_words_first, rule.adds_bos == adds_bos))
    return best.names[0]


def _composes(tokenizer: Tokenizer) -> bool:
    """Whether it normalizes text to NFC, the only change that a GGUF can describe, spaces aside."""
    if (normalizer := tokenizer._pipeline.normalizer) is None:
        return False
    normalized = normalizer.normalize_str(_NORMALIZED_PROBE).replace(SPACE, " ").removeprefix(" ")
    if normalized not in (_NORMALIZED_PROBE, unicodedata.normalize("NFC", _NORMALIZED_PROBE)):
        raise UnsupportedError(
            f"The tokenizer of {tokenizer._settings.origin} changes text before splitting it, in a way that a GGUF "
            f"cannot describe: {_NORMALIZED_PROBE!r} becomes {normalized!r}. {_KEEP_SAFETENSORS}",
            path=tokenizer._settings.origin,
        )
    return bool(normalized != _NORMALIZED_PROBE)


def padding_token(index: int) -> str:
    """What GGUF lists for a row that has no token."""
    return f"[PAD{index}]"


def _tokens(tokenizer: Tokenizer, rows: int, sentencepiece: bool) -> tuple[list[str], list[int]]:
    tokens, kinds, unknown = [], [], tokenizer._settings.named.get("unk_token")
    for index in range(rows):
        token = tokenizer._pipeline.id_to_token(index)
        if token in (None, padding_token(index)):
            token, kind = padding_token(index), Kind.UNUSED
        elif index in tokenizer._added:
            control = Kind.UNKNOWN if sentencepiece and token == unknown else Kind.CONTROL
            token = tokenizer._added[index].content
            kind = control if index in tokenizer._control_ids else Kind.USER_DEFINED
        else:
            kind = Kind.BYTE if sentencepiece and len(token) == 6 and token.startswith("<0x") else Kind.NORMAL
        tokens.append(token)
        kinds.append(int(kind))
    return tokens, kinds


def _merges(model: models.BPE) -> list[str]:
    """As "left right". A file is the leanest way to get them: the JSON of a large vocabulary takes 100 MiB."""
    with tempfile.TemporaryDirectory() as folder:
        _, path = model.save(folder)
        return Path(path).read_bytes().decode().split("\n")[1:-1]  # after the version's line


def _scores(tokenizer: Tokenizer, tokens: list[str]) -> list[float]:
    """The original's, or else scores that merge in the same order."""
    if (path := Path(tokenizer._settings.origin, "tokenizer.model")).exists():
        original = sentencepiece_vocabulary(path)
        by_token = dict(zip(original.tokens, original.scores))
    else:  # these tokens may hold line ends, which `_merges` cannot tell from its own
        merges = json.loads(tokenizer._pipeline.to_str())["model"]["merges"]
        by_token = {"".join(merges[rank]): -float(rank) for rank in reversed(range(len(merges)))}
    return [by_token.get(token, -1e9) for token in tokens]


def _vocabulary_keys(tokenizer: Tokenizer, rows: int, pre_tokenizer: str | None) -> dict[str, Any]:
    model, sentencepiece = tokenizer._pipeline.model, not tokenizer._is_byte_level
    if not isinstance(model, models.BPE) or (sentencepiece and not model.byte_fallback):
        origin = tokenizer._settings.origin
        raise UnsupportedError(
            f"The tokenizer of {origin} is neither byte-level nor SentencePiece BPE, so it cannot go into a GGUF. "
            + _KEEP_SAFETENSORS,
            path=origin,
        )
    composes = _composes(tokenizer)
    tokens, kinds = _tokens(tokenizer, rows, sentencepiece)
    if sentencepiece:
        if pre_tokenizer:
            raise OptionError(
                "`pre_tokenizer` is for byte-level tokenizers, and this one is SentencePiece.", option="pre_tokenizer"
            )
        prefixed = tokenizer._pipeline.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
        keys = {
            "model": "llama",
            "pre": "default",
            "scores": _scores(tokenizer, tokens),
            "add_space_prefix": prefixed,
        }
    else:
        keys = {
            "model": "gpt2",
            "pre": pre_tokenizer or split_rule_of(tokenizer, model.ignore_merges),
            "merges": _merges(model),
            "normalizer.nfc": composes,
        }
    return keys | {"tokens": tokens, "token_type": kinds}


def _sampling_keys(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF has no `do_sample`: a model samples if it has any of these keys but the penalty."""
    samples = sampling.get("do_sample")
    return {
        f"general.sampling.{SAMPLING_KEYS[name]}": int(value) if name == "top_k" else float(value)
        for name, value in {"temperature": 1.0, **sampling}.items()
        if name in SAMPLING_KEYS and (samples or name == "repetition_penalty")
    }


def tokenizer_keys(
    tokenizer: Tokenizer, rows: int, end_ids: frozenset[int], pre_tokenizer: str | None
) -> dict[str, Any]:
    settings = tokenizer._settings
    keys = _vocabulary_keys(tokenizer, rows, pre_tokenizer)
    keys |= {"add_bos_token": bool(settings.before), "add_eos_token": bool(settings.after)}
    for name, key in NAMED_TOKEN_KEYS.items():
        if (index := tokenizer._pipeline.token_to_id(settings.named.get(name, ""))) is not None and index < rows:
            keys[f"{key}_token_id"] = index
    if settings.before:
        keys["bos_token_id"] = settings.before[0]
    further_ends = [each for each in dict.fromkeys([*settings.end_ids, *sorted(end_ids)]) if each < rows]
    if further_ends:
        keys.setdefault("eos_token_id", further_ends[0])
    keys |= zip(("eot_token_id", "eom_token_id"), (each for each in further_ends if each != keys["eos_token_id"]))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {END_IDS_KEY: further_ends}
    metadata |= {
        TEMPLATE_KEY + ("" if name == "default" else f".{name}"): text for name, text in settings.templates.items()
    }
    metadata["tokenizer.chat_templates"] = [name for name in settings.templates if name != "default"]
    return metadata | _sampling_keys(settings.sampling)


def copied_keys(metadata: Mapping[str, Any], rows: int, pre_tokenizer: str | None) -> dict[str, Any]:
    """A GGUF's own tokenizer, whatever its kind; empty if it does not have one token for each row."""
    keys = {key: metadata[key] for key in metadata if key.startswith(("tokenizer.", "general.sampling.", END_IDS_KEY))}
    if len(keys.get("tokenizer.ggml.tokens", ())) != rows:
        return {}
    return keys | {"tokenizer.ggml.pre": pre_tokenizer} if pre_tokenizer else keys
