"""Builds the tensor table of a model from its blocks and its family's naming."""

import numpy as np

from hybridload.architecture.spec import Spec
from hybridload.schema.rows import LayerRows, Naming
from hybridload.schema.table import UNCHANGED, Table, Transform

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
EMBEDDING_NAMES = (  # in files
    *(EMBEDDING, "model.embed_tokens.weight", "embed.weight", "tok_embeddings.weight"),
    *(f"{base}embeddings.word_embeddings.weight" for base in ("", "bert.", "roberta.")),
    *("backbone.embeddings.weight", "backbone.embedding.weight"),
)


def plus(offset: float) -> Transform:
    """The transform of a tensor that is stored with `offset` added to each value."""
    amount = np.float32(offset)
    return Transform(values=(lambda x: x + amount, lambda x: x - amount)) if offset else UNCHANGED


def table_size(spec: Spec) -> int:
    """Estimates how large the model's table would be, without building it."""
    blocks = [block for layer in spec.layers for block in layer.blocks]
    return sum(each.table_size for each in (spec.stem, *blocks) if each)


def build_table(spec: Spec, naming: Naming) -> Table:
    """Builds the table of all of a model's tensors."""
    table, to_gguf_norm = Table(), plus(spec.norm_offset)
    outside = LayerRows(table, naming, None, spec.hidden, spec.vocabulary, to_gguf_norm)
    if spec.stem:
        spec.stem.add_tensors(outside)
        table.stem = frozenset(table.parts)
    else:
        outside.linear("token_embd", naming.embedding, spec.vocabulary, spec.hidden)
    for index in range(len(spec.layers)):
        spec.add_layer_tensors(index, LayerRows(table, naming, index, spec.hidden, spec.vocabulary, to_gguf_norm))
    if spec.merge:
        spec.merge.add_tensors(outside)
    if spec.has_final_norm:
        outside.norm("output_norm", naming.final_norm, spec.hidden)
    if spec.head:
        spec.head.add_tensors(outside)
        table.unused |= {HEAD, f"{naming.head}.weight"}
    else:
        outside.linear("output", naming.head, spec.vocabulary, spec.hidden)
    return table
