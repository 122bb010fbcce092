"""Reads DeepSeek's Engram, an embedding of hashed n-grams, from a config and from GGUF keys.

A config implies the constants of the hash, and a tokenizer the map of its tokens. A GGUF states both.
"""

import re
import unicodedata
from itertools import accumulate, pairwise

import numpy as np

from hybridload.architecture import readers
from hybridload.architecture.family import Fields, GgufFields
from hybridload.architecture.spec import Spec
from hybridload.blocks.ngram_embedding import NGRAM_TABLE, Engram, primes_from
from hybridload.formats import limits
from hybridload.program.settings import NgramHash
from hybridload.schema.config import Config
from hybridload.schema.table import Table
from hybridload.text.hf_tokenizers import TokenizerPipeline

TOKEN_MAP = "engram_token_map"
KEYS = {
    "engram_layer_ids": ("ple.layers", list),
    "engram_max_ngram_size": ("ple.ngram_size", int),
    "engram_n_heads": ("ple.heads_per_ngram", int),
    "engram_head_dim": ("embedding_length_per_layer_input", int),
    "engram_pad_token_id": ("engram.pad_token_id", int),
}
# Our own config fields, for what a GGUF states.
_STATED = {
    "engram_multipliers": "ple.layer_multipliers",
    "engram_head_sizes": "ple.head_vocab_sizes",
    TOKEN_MAP: "engram.token_map",
}
_OFFSETS = "ple.head_offsets"
_BLANKS = " \v\f\x85\u1680\u2028\u2029"  # those of Unicode that `_folded` has not made spaces
_MOST_TABLES = 16
_SEED_OF_A_LAYER = 10007


def _folded(text: str) -> str:
    letters = (each.lower() for each in unicodedata.normalize("NFKD", text) if unicodedata.category(each)[0] != "M")
    spaced = re.sub(r"[ \t\r\n]+", " ", "".join(letters))
    return spaced if spaced == " " else spaced.strip(_BLANKS) or text


def token_map(tokenizer: TokenizerPipeline) -> list[int]:
    """Numbers the tokens again, with one number for those that differ only in case, accents and blank space."""
    numbers: dict[str | None, int] = {}

    def number_of(token_id: int) -> int:
        text = tokenizer.decode([token_id])
        has_partial_character = "\N{REPLACEMENT CHARACTER}" in text
        spelling = tokenizer.id_to_token(token_id) if has_partial_character else _folded(text)
        return numbers.setdefault(spelling, len(numbers))

    return [*map(number_of, range(tokenizer.size))]


def _usual_multipliers(layers: list[int], length: int, vocabulary: int) -> list[int]:
    """Draws odd numbers for each layer, whose products with the numbers of tokens fit in 63 bits."""
    bound = (2**63 - 1) // vocabulary // 2
    drawn = (np.random.default_rng(_SEED_OF_A_LAYER * layer).integers(0, bound, length, np.int64) for layer in layers)
    return [2 * int(each) + 1 for row in drawn for each in row]


def _token_map_in(config: Config, vocabulary: int, pad: int) -> tuple[int, ...] | None:
    if not config.has(TOKEN_MAP):
        return None
    numbers = tuple(config.items(TOKEN_MAP, int))
    found = set(numbers)
    if (len(found) != vocabulary or found != set(range(vocabulary))) and not config.findings.problems:
        problem = f"has engram_compressed_vocab_size = {vocabulary:,}, but its tokens map to {len(found):,} numbers"
        config.complain(problem, "Use the model's own tokenizer, with no tokens added.")
    config.require(pad < len(numbers), f"has engram_pad_token_id = {pad}, which is no token")
    return None if config.findings.problems else numbers


def blocks(config: Config, streams: int) -> dict[int, Engram]:
    """Reads the Engram of each layer that has one."""
    if not (layers := config.items("engram_layer_ids", int)):
        return {}
    rows = config.items("engram_num_embeddings", int)
    valid = len(layers) <= _MOST_TABLES and all(a < b for a, b in pairwise([-1, *layers, readers.layer_count(config)]))
    config.require(valid, f"should have up to {_MOST_TABLES} of its layers in engram_layer_ids, in order")
    config.require(len(rows) == len(layers), "should have engram_num_embeddings for each of its engram_layer_ids")
    length, width = config.integer("engram_max_ngram_size", least=2, most=8), config.integer("engram_head_dim")
    heads = (length - 1) * config.integer("engram_n_heads", most=32)
    vocabulary, pad = config.integer("engram_compressed_vocab_size"), config.integer("engram_pad_token_id", least=0)
    least, numbers = config.integer("engram_vocab_size", most=2**28), _token_map_in(config, vocabulary, pad)
    if config.findings.problems:
        return {}
    count = len(layers)
    multipliers = readers.hash_constants(
        config, "engram_multipliers", count * length, 2**63, lambda: _usual_multipliers(layers, length, vocabulary)
    )
    sizes = readers.hash_constants(
        config, "engram_head_sizes", count * heads, limits.DIMENSION, lambda: primes_from(least, count * heads)
    )

    def block(index: int) -> Engram:
        own = sizes[index * heads : (index + 1) * heads]
        fits = all(own) and sum(own) <= rows[index] and sum(rows) <= limits.DIMENSION
        config.require(fits, f"has Engram heads that do not fit a table of {rows[index]:,} rows")
        hashing = NgramHash(
            multipliers=multipliers[index * length : (index + 1) * length],
            head_sizes=own,
            head_offsets=tuple(accumulate(own[:-1], initial=0)),
            pad_id=numbers[pad] if numbers else 0,
            token_map=numbers,
        )
        return Engram(streams=streams, hashing=hashing, head_dim=width, rows=rows[index])

    return {layer: block(index) for index, layer in enumerate(layers)}


def _by_layer(spec: Spec) -> dict[int, Engram]:
    return {index: block for index, layer in enumerate(spec.layers) if (block := layer.find(Engram))}


def add_joined_table(table: Table, spec: Spec) -> None:
    """Adds the one tensor in which a GGUF has the tables of all layers."""
    if parts := [table.parts[f"{block.table(layer)}.weight"] for layer, block in _by_layer(spec).items()]:
        table.store("gguf", f"{NGRAM_TABLE}.weight", parts)


def from_gguf(fields: GgufFields) -> Fields:
    """Reads the constants of the hash. Each layer's rows follow those of the layer before, and so do each head's."""
    if not (count := len(fields.items("ple.layers", int))):
        return {}
    values: Fields = {name: fields.items(key, int) for name, key in _STATED.items()}
    sizes, offsets = values["engram_head_sizes"], fields.items(_OFFSETS, int)
    for key in (*_STATED.values(), _OFFSETS):
        fields.require(bool(fields.get(key, None)), f"lacks {key}")
    heads = len(sizes) // count
    fields.require(len(offsets) == len(sizes) == count * heads, f"should have as many {_OFFSETS} as heads")
    if fields.findings.problems:
        return {}
    in_turn = all(offsets[n] == offsets[n - 1] + sizes[n - 1] for n in range(len(sizes)) if n % heads)
    fields.require(in_turn and not offsets[0], f"has {_OFFSETS} that do not follow each other")
    table = fields.tensors.get(f"{NGRAM_TABLE}.weight")
    end = table.shape[0] if table and table.shape else offsets[-1] + sizes[-1]
    return values | {
        "engram_num_embeddings": [stop - start for start, stop in pairwise([*offsets[::heads], end])],
        "engram_vocab_size": sizes[0],
        "engram_compressed_vocab_size": max(values[TOKEN_MAP]) + 1,
    }


def to_gguf(spec: Spec) -> Fields:
    """Gives the keys with the constants of the hash."""
    if not (found := list(_by_layer(spec).values())):
        return {}
    starts = accumulate((each.rows for each in found), initial=0)
    return {
        _STATED["engram_multipliers"]: [number for each in found for number in each.hashing.multipliers],
        _STATED["engram_head_sizes"]: [size for each in found for size in each.hashing.head_sizes],
        _STATED[TOKEN_MAP]: list(found[0].hashing.token_map or ()),
        _OFFSETS: [start + offset for each, start in zip(found, starts) for offset in each.hashing.head_offsets],
    }
