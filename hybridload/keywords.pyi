"""The static types of the keyword options. tools/keywords.py writes this file from options.py."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from hybridload.utils import PathLike

class SourceArguments(TypedDict, total=False):
    experts: PathLike | None
    overlay: Mapping[str, PathLike] | None
    config: PathLike | None
    select: str | None
    overrides: Mapping[str, Any] | None
    revision: str | None
    lora: PathLike | None
    mmproj: PathLike | None

class ConvertArguments(SourceArguments, total=False):
    type: str | None
    experts_type: str | None
    format: str | None
    imatrix: PathLike | None
    split_size: int | str | None
    pre_tokenizer: str | None
    threads: int | None
    force: bool | None

class LoadArguments(SourceArguments, total=False):
    device: str | None
    backend: str | None
    cluster: str | None
    threads: int | None
    context: int | None
    parallel: int | None
    conversations: int | None
    ram: int | str | None
    vram: int | str | Sequence[int | str] | None
    kv_type: str | None
    cache_dir: PathLike | None
    cache_size: int | str | None
    quant: str | None
    draft: PathLike | None
    draft_vocab: PathLike | None
    sparse: bool | None
    chat_template: PathLike | None

class GenerationArguments(TypedDict, total=False):
    max_new_tokens: int | None
    thinking_budget: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    seed: int | None
    stop: Sequence[str] | None
    ignore_eos: bool | None
    schema: Mapping[str, Any] | type | str | None
    regex: str | None
    grammar: str | None
    cache_salt: str | None
    cache_prompt: bool | None
