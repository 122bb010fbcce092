"""Builds a tokenizer.json from a plain list of tokens, as GGUF, SentencePiece, tiktoken and Tekken files have it."""

import base64
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from hybridload.errors import blaming_library, printable
from hybridload.formats import limits
from hybridload.text.hf_tokenizers import AddedToken, Document, TokenizerPipeline, added_token_entries, serialized

log = logging.getLogger(__name__)

SPACE = "\u2581"  # SentencePiece's
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}

# The code points that DeepSeek's first tokenizer counts as cased letters.
_CASED = (
    "41-5a 61-7a b5 c0-d6 d8-f6 f8-1ba 1bc-1bf 1c4-293 295-2af 370-373 376-377 37b-37d 37f 386 388-38a 38c 38e-3a1 "
    "3a3-3f5 3f7-481 48a-52f 531-556 10a0-10c5 13a0-13f5 13f8-13fd 1c90-1cba 1cbd-1cbf 1d00-1d2b 1d6b-1d77 "
    "1d79-1d9a 1e00-1f15 1f18-1f1d 1f20-1f45 1f48-1f4d 1f50-1f57 1f59 1f5b 1f5d 1f5f-1f7d 1f80-1fb4 1fb6-1fbc 1fbe "
    "1fc2-1fc4 1fc6-1fcc 1fd0-1fd3 1fd6-1fdb 1fe0-1fec 1ff2-1ff4 1ff6-1ffc 2102 2107 210a-2113 2115 2119-211d 2124 "
    "2126 2128 212a-212d 212f-2134 2139 213c-213f 2145-2149 214e 2183-2184 2c00-2c7b 2c7e-2ce4 2ceb-2cee 2cf2-2cf3 "
    "a640-a66d a680-a69b a722-a76f a771-a787 a78b-a78e ab70-abbf fb00-fb06 fb13-fb17 ff21-ff3a ff41-ff5a "
    "10400-1044f 104b0-104d3 104d8-104fb 10c80-10cb2 10cc0-10cf2 118a0-118df 1e900-1e943 "
)
_CASED_CLASS = re.sub(r"\w+", lambda match: rf"\x{{{match[0]}}}", _CASED).replace(" ", "")
_CJK = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # groups of three digits, counted from the right


def _whole_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _words_by_case(digits: str, ending: str, trailing: str, only: str = "") -> str:
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|{_SPACES}"


_GPT4O = _words_by_case(_THREE_DIGITS, f"{_CONTRACTION}?", r"\r\n/")


@dataclass(frozen=True)
class SplitRule:
    """A pre-tokenizer of byte-level BPE, which a GGUF only names, in tokenizer.ggml.pre."""

    names: tuple[str, ...]  # the first is the one that we write
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words_first: bool = False  # a piece that is a token is taken as it is, without merging
    adds_bos: bool = False
    composes: bool = False  # NFC

    def pre_tokenizer(self) -> dict[str, Any]:
        """Writes it as tokenizer.json does."""
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        return {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]}


RULES = (
    SplitRule(("gpt-2", "phi-2", "gigachat"), (_GPT2,)),
    SplitRule(("olmo", "mpt"), (_GPT2,), composes=True),
    SplitRule(("smollm", "refact", "starcoder"), (_ONE_DIGIT, _GPT2)),
    SplitRule(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"), (_whole_words(_THREE_DIGITS),), True, adds_bos=True
    ),
    SplitRule(("glm4", "glm5", "chatglm-bpe"), (_whole_words(_THREE_DIGITS),), whole_words_first=True),
    SplitRule(("dbrx", "smaug-bpe"), (_whole_words(_THREE_DIGITS),)),
    SplitRule(("qwen2", "deepseek-r1-qwen", "bailingmoe", "bailingmoe2"), (_whole_words(_ONE_DIGIT),), composes=True),
    SplitRule(("solar-open",), (_whole_words(_ONE_DIGIT),)),
    SplitRule(("qwen35",), (_whole_words(_ONE_DIGIT, r"\p{L}\p{M}"),), composes=True),
    SplitRule(("minicpm5",), (_THREE_DIGITS, _whole_words(r"\p{N}+")), whole_words_first=True),
    SplitRule(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    SplitRule(("gpt-4o", "llama4"), (_GPT4O,)),
    SplitRule(("minimax-m2",), (_GPT4O,), composes=True),
    SplitRule(
        ("tekken", "pixtral"), (_words_by_case(_ONE_DIGIT, "", r"\r\n/"),), whole_words_first=True, adds_bos=True
    ),
    SplitRule(("tekken-num3",), (_words_by_case(_THOUSANDS, "", r"\r\n/"),), whole_words_first=True, adds_bos=True),
    SplitRule(
        ("kimi-k2",),
        (r"\p{Han}+|" + _words_by_case(_THREE_DIGITS, f"{_CONTRACTION}?", r"\r\n", r"&&[^\p{Han}]"),),
        whole_words_first=True,
    ),
    SplitRule(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _ONE_DIGIT)),
    SplitRule(
        ("deepseek-llm",),
        (
            r"[\r\n]",
            rf"\s?[{_CASED_CLASS}]+",
            r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
            r"\s+$",
            _CJK,
            _ONE_DIGIT,
        ),
    ),
    SplitRule(
        ("deepseek-v3", "joyai-llm", "hunyuan-dense"),
        (
            _THREE_DIGITS,
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        ),
    ),
)
RULE_NAMED = {name: rule for rule in RULES for name in rule.names}


class Kind(IntEnum):
    """A token's type, numbered as in GGUF and SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@cache
def byte_alphabet() -> dict[str, int]:
    """Maps byte-level BPE's characters to bytes: the visible ones stand for themselves, the rest are from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(hidden)}


def replace_step(old: str, new: str) -> Document:
    """Makes a normalizer or a decoder that replaces one string with another."""
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def bpe_document(ids: Mapping[str, int], merges: Sequence[str | tuple[str, str]] = (), **options: object) -> Document:
    """A tokenizer.json with a model and no other step."""
    steps = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    model = {"type": "BPE", **options, "vocab": ids, "merges": merges}
    return {"version": "1.0", "added_tokens": [], **dict.fromkeys(steps), "model": model}


@dataclass
class Vocabulary:
    """A list of tokens, with what it takes to split a text into them."""

    tokens: list[str]
    kinds: list[int]
    rule: SplitRule | None = None  # None for SentencePiece
    merges: Sequence[str] = ()  # "left right"
    scores: Sequence[float] = ()
    space_prefix: bool = False
    composes: bool = False
    strips_after_added: bool = False  # as Phi-3's added tokens do

    def ids_of(self, *kinds: Kind) -> list[int]:
        """Lists the ids of the tokens of these kinds."""
        wanted = frozenset(kinds)
        return [index for index, kind in enumerate(self.kinds) if kind in wanted]

    def implied_merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """Every way to make a token of two others, best token first: what merging by score or by rank does."""

        order = self.ids_of(Kind.NORMAL)
        if self.scores:
            order.sort(key=lambda index: -self.scores[index])
        return [
            (left, right)
            for token in map(self.tokens.__getitem__, order)
            for cut in range(1, min(len(token), 256))
            if (left := token[:cut]) in ids and (right := token[cut:]) in ids
        ]

    def added_tokens(self) -> list[Document]:
        """Lists the tokens that are found in a text before it is split, as tokenizer.json does."""
        tokens = {
            index: AddedToken(
                token,
                special=self.kinds[index] != Kind.USER_DEFINED,
                rstrip=self.strips_after_added and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for index in self.ids_of(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
            if (token := self.tokens[index])
        }
        return added_token_entries(tokens)

    def token_ids(self) -> dict[str, int]:
        """Maps each token to its id."""
        ids = dict(zip(self.tokens, count()))
        if len(ids) < len(self.tokens):  # a token that is listed twice has its first id
            ids.update(zip(reversed(self.tokens), count(len(self.tokens) - 1, -1)))
        return ids

    def _listed_merges(self) -> Sequence[str | tuple[str, str]]:
        """Gives the merges as "left right" where that is unambiguous, since pairs take half as long again to load."""
        joined = "".join(self.merges)
        if joined.count(" ") == len(self.merges) and "#version" not in joined:
            return list(self.merges)
        return [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in self.merges]

    def _byte_level_document(self, rule: SplitRule) -> Document:
        ids = self.token_ids()
        merges = self._listed_merges() or self.implied_merges(ids)
        return bpe_document(ids, merges, ignore_merges=rule.whole_words_first) | {
            "normalizer": {"type": "NFC"} if self.composes else None,
            "pre_tokenizer": rule.pre_tokenizer(),
            "decoder": BYTE_LEVEL,
        }

    def _sentencepiece_document(self) -> Document:
        ids = self.token_ids()
        unknown = next((self.tokens[index] for index in self.ids_of(Kind.UNKNOWN)), None) or None
        normalizers = [replace_step(" ", SPACE)]
        decoders = [replace_step(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self.space_prefix:
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        options = {"unk_token": unknown, "fuse_unk": bool(unknown), "byte_fallback": True}
        return bpe_document(ids, self._listed_merges() or self.implied_merges(ids), **options) | {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def document(self) -> Document:
        """Builds its tokenizer.json."""
        if set(map(type, self.tokens)) - {str}:
            raise ValueError("its tokens are not all text")
        document = self._byte_level_document(self.rule) if self.rule else self._sentencepiece_document()
        return document | {"added_tokens": self.added_tokens()}

    def lookup_only(self) -> TokenizerPipeline:
        """Builds a pipeline that knows the tokens, but not how to split text into them."""
        return TokenizerPipeline(serialized(bpe_document(self.token_ids()) | {"added_tokens": self.added_tokens()}))


# A tekken.json of version 7 or before lists no special tokens, and has these.
_FIRST_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


@blaming_library("sentencepiece")
def sentencepiece_vocabulary(data: bytes, path: Path) -> Vocabulary:
    """Reads a SentencePiece tokenizer.model."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=data)
    if not model.normalize("\ufb01  x").endswith("\ufb01\u2581\u2581x"):
        log.warning(
            "%s normalizes characters or spaces, which hybridload does not do for such a file. Some texts get other "
            "tokens. Put the model's tokenizer.json beside it.",
            printable(str(path)),
        )
    tests = {
        Kind.UNKNOWN: model.is_unknown,
        Kind.CONTROL: model.is_control,
        Kind.UNUSED: model.is_unused,
        Kind.BYTE: model.is_byte,
    }
    ids = range(model.vocab_size())
    return Vocabulary(
        tokens=[model.id_to_piece(index) for index in ids],
        kinds=[next((kind for kind, test in tests.items() if test(index)), Kind.NORMAL) for index in ids],
        scores=[model.get_score(index) for index in ids],
        space_prefix=model.normalize("a") != "a",
    )


def _byte_level_tokens(in_base64: Iterable[str]) -> list[str]:
    letters = {byte: letter for letter, byte in byte_alphabet().items()}
    return ["".join(map(letters.__getitem__, base64.b64decode(word))) for word in in_base64]


def tiktoken_vocabulary(text: str) -> Vocabulary:
    """Reads Kimi's tiktoken.model: a line for each token, in the order of their ranks."""
    tokens = _byte_level_tokens(line.split()[0] for line in text.splitlines() if line.strip())
    return Vocabulary(tokens, [Kind.NORMAL] * len(tokens), RULE_NAMED["kimi-k2"])


def tekken_vocabulary(document: Mapping[str, Any]) -> Vocabulary:
    """Reads Mistral's tekken.json. Special tokens come first, and it lists more words than the model has rows for."""
    config = document["config"]
    size, special_count = config["default_vocab_size"], config["default_num_special_tokens"]
    if not 0 <= special_count <= min(size, 2**16) or size > min(special_count + len(document["vocab"]), limits.TOKENS):
        raise ValueError(f"it does not have the {size:,} tokens, {special_count:,} of them special, that it claims")
    named = {each["rank"]: each["token_str"] for each in document.get("special_tokens") or ()}
    named = named or dict(enumerate(_FIRST_TEKKEN_SPECIALS))
    specials = [named.get(index, f"<SPECIAL_{index}>") for index in range(special_count)]
    ranked = sorted(document["vocab"], key=lambda each: each["rank"])[: size - special_count]
    words = _byte_level_tokens(each["token_bytes"] for each in ranked)
    rule = replace(RULE_NAMED["tekken"], patterns=(config["pattern"],))
    return Vocabulary([*specials, *words], [*[Kind.CONTROL] * len(specials), *[Kind.NORMAL] * len(words)], rule)
