"""Builds a `tokenizers` pipeline from a plain list of tokens, as GGUF and SentencePiece files have it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

from hybridload.text.split_rules import SplitRule

SPACE = "\u2581"  # SentencePiece's


class Kind(IntEnum):
    """The numbers are those of GGUF and of SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@cache
def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes visible bytes as themselves, and the others as the characters from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(hidden)}


@dataclass
class Vocabulary:
    tokens: list[str]
    kinds: list[int]
    rule: SplitRule | None = None  # None for SentencePiece
    merges: Sequence[str] = ()  # "left right"
    scores: Sequence[float] = ()
    space_prefix: bool = False
    composes: bool = False
    strips_after_added: bool = False  # as Phi-3's added tokens do

    def ids_of(self, *kinds: Kind) -> list[int]:
        wanted = frozenset(kinds)
        return [index for index, kind in enumerate(self.kinds) if kind in wanted]

    def implied_merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """Every way to make a token of two others, best token first: what merging by score or by rank does."""

        def splits(token: str) -> Iterator[tuple[str, str]]:
            halves = ((token[:cut], token[cut:]) for cut in range(1, min(len(token), 256)))
            return (pair for pair in halves if pair[0] in ids and pair[1] in ids)

        order = self.ids_of(Kind.NORMAL)
        if self.scores:
            order.sort(key=lambda index: -self.scores[index])
        return [pair for index in order for pair in splits(self.tokens[index])]

    def _added_tokens(self) -> list[AddedToken]:
        return [
            AddedToken(
                token,
                special=self.kinds[index] != Kind.USER_DEFINED,
                normalized=False,
                rstrip=self.strips_after_added and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for index in self.ids_of(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
            if (token := self.tokens[index])
        ]

    def _ids(self) -> dict[str, int]:
        return dict(zip(reversed(self.tokens), range(len(self.tokens) - 1, -1, -1)))  # the first of two equals wins

    def lookup_only(self) -> tokenizers.Tokenizer:
        """Knows the tokens, but not how to split text into them."""
        built = tokenizers.Tokenizer(models.BPE(self._ids(), []))
        built.add_tokens(self._added_tokens())
        return built

    def pipeline(self) -> tokenizers.Tokenizer:
        ids = self._ids()
        if self.rule:
            merges = [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in self.merges]
            built = tokenizers.Tokenizer(
                models.BPE(ids, merges or self.implied_merges(ids), ignore_merges=self.rule.whole_words_first)
            )
            built.pre_tokenizer, built.decoder = self.rule.pre_tokenizer(), decoders.ByteLevel()
            if self.composes:
                built.normalizer = normalizers.NFC()
        else:
            unknown = next((token for token, kind in zip(self.tokens, self.kinds) if kind == Kind.UNKNOWN), None)
            fallback = {"unk_token": unknown, "fuse_unk": True} if unknown else {}
            built = tokenizers.Tokenizer(models.BPE(ids, self.implied_merges(ids), byte_fallback=True, **fallback))
            prefix = [normalizers.Prepend(SPACE)] if self.space_prefix else []
            built.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
            strip = [decoders.Strip(" ", 1)] if self.space_prefix else []
            built.decoder = decoders.Sequence(
                [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
            )
        built.add_tokens(self._added_tokens())
        return built
