"""The keyword options of the public functions: each one's type, default, check and help, declared once.

The command-line flags (cli/flags.py) follow from these declarations, and so do the static types of the keywords
(keywords.pyi, which tools/keywords.py writes).
"""

# ruff: noqa: RUF009 - `option` is a dataclass field

import math
import numbers
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, NamedTuple, TypeVar

from hybridload.errors import OptionError
from hybridload.utils import PathLike, parse_size

T = TypeVar("T")
AnyOptions = TypeVar("AnyOptions", bound="Options")


def _require(holds: object, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise OptionError(f"{name}={value!r:.40} should be {wanted}.", option=name)


def check_number(name: str, value: Any, least: float, most: float = math.inf, *, whole: bool = False) -> None:
    """Raises an OptionError unless `value` is a number within the bounds."""
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most or value == math.inf:  # type: ignore[operator]
        bounds = f"from {least:,} to {most:,}" if most < math.inf else f"of at least {least:,}"
        _require(False, name, value, f"a {'whole ' if whole else ''}number {bounds}")


class ValueKind:
    """A kind of value that an option takes. This base class accepts anything, and leaves the check to its user."""

    def __init__(self, metavar: str | None = None) -> None:
        self.metavar = metavar  # what stands for the value in --help

    def checked(self, name: str, value: Any) -> Any:
        """Returns the value in its usual form, or raises an OptionError."""
        return value


class Number(ValueKind):
    """A real number within bounds."""

    def __init__(self, least: float, most: float = math.inf) -> None:
        super().__init__()
        self._bounds = least, most

    def checked(self, name: str, value: Any) -> Any:
        check_number(name, value, *self._bounds, whole=isinstance(self, Whole))
        return value


class Whole(Number):
    """An integer within bounds."""


class Tokens(Whole):
    """A number of tokens, which a flag may also write as 8k."""


class Size(ValueKind):
    """A number of bytes, or a text such as "12G"."""

    def checked(self, name: str, value: Any) -> Any:
        parse_size(value, name)
        return value


class Sizes(ValueKind):
    """One size, or a list with one for each GPU. The flag may be repeated."""

    def checked(self, name: str, value: Any) -> Any:
        sizes = value if isinstance(value, list | tuple) else [value]
        _require(sizes, name, value, "a size such as '10G', or a list with one for each GPU")
        for size in sizes:
            parse_size(size, name)
        return sizes[0] if len(sizes) == 1 else list(sizes)


class Switch(ValueKind):
    """True or False."""

    def checked(self, name: str, value: Any) -> Any:
        _require(isinstance(value, bool), name, value, "True or False")
        return value


class OneOf(ValueKind):
    """One of a few words, in either case."""

    def __init__(self, *words: str) -> None:
        super().__init__(f"[{'|'.join(words)}]")
        self._words = {word.lower(): word for word in words}

    def checked(self, name: str, value: Any) -> Any:
        _require(str(value).lower() in self._words, name, value, f"one of: {', '.join(self._words.values())}")
        return self._words[str(value).lower()]


def _gpu_numbers(device: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", device)]


class Device(ValueKind):
    """A device's name, several GPUs' numbers, or a torch.device."""

    def checked(self, name: str, value: Any) -> Any:
        is_sound = re.fullmatch(r"auto|cpu|cuda(:\d{1,9}(,\d{1,9})*)?", str(value))
        _require(is_sound, name, value, "'auto', 'cpu', 'cuda' or 'cuda:N', or several GPUs as in 'cuda:0,1'")
        gpus = _gpu_numbers(str(value))
        _require(len(set(gpus)) == len(gpus), name, value, "a list in which each GPU occurs once")
        return str(value)


class ClusterAddress(ValueKind):
    """Where a Ray cluster's head listens. Ray would take other words as a wish for a new cluster, or for its client."""

    def checked(self, name: str, value: Any) -> Any:
        is_sound = isinstance(value, str) and re.fullmatch(r"auto|([\w.-]+|\[[\w:.%]+\]):\d{1,5}", value)
        _require(is_sound, name, value, "'auto' or the address of Ray's head, as in '192.168.1.10:6379'")
        return value


class PathOrText(ValueKind):
    """A string or a path object."""

    def checked(self, name: str, value: Any) -> Any:
        _require(isinstance(value, str | os.PathLike), name, value, "a path or a string")
        return value


class Text(ValueKind):
    """One string."""

    def checked(self, name: str, value: Any) -> Any:
        _require(isinstance(value, str), name, value, "a string")
        return value


class Texts(ValueKind):
    """One string or several. The flag may be repeated."""

    def checked(self, name: str, value: Any) -> Any:
        texts = [value] if isinstance(value, str) else value
        is_sound = isinstance(texts, list | tuple) and all(isinstance(each, str) and each for each in texts)
        _require(is_sound, name, value, "a string or a list of strings, none of them empty")
        return texts


class Dictionary(ValueKind):
    """A dict with strings for keys. The flag may be repeated, with one NAME=VALUE each time."""

    example = "{'rope_theta': 1e6}"

    def checked(self, name: str, value: Any) -> Any:
        is_sound = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
        _require(is_sound, name, value, f"a dict, such as {self.example}")
        return value


class Overlay(Dictionary):
    """A dict from patterns of tensor names to the sources of those tensors."""

    example = "{'lm_head.*': 'other.gguf'}"

    def checked(self, name: str, value: Any) -> Any:
        for pattern, source in super().checked(name, value).items():
            if not isinstance(source, str | os.PathLike):
                raise OptionError(
                    f"The overlay for {pattern!r} is of the type {type(source).__name__}, and should be a path or a "
                    "Hub id. Save the tensors to a safetensors file under their names, and give that file.",
                    option=name,
                )
        return value


class Declaration(NamedTuple):
    """What `option` was told about one option."""

    default: Any
    kind: ValueKind
    help: str | None
    short_flag: str | None


def option(default: T, kind: ValueKind, help: str | None = None, *, short_flag: str | None = None) -> T:
    """Declares a field of an `Options` class. One without `help` has no flag."""
    return field(default=default, metadata={"declaration": Declaration(default, kind, help, short_flag)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of a set of options, which are checked when it is made."""

    @classmethod
    @cache
    def declarations(cls) -> dict[str, Declaration]:
        """Each option's declaration, by its keyword."""
        return {each.name: each.metadata["declaration"] for each in fields(cls) if each.metadata}

    def __post_init__(self) -> None:
        for name, declared in self.declarations().items():
            if (value := getattr(self, name)) is not declared.default:
                object.__setattr__(self, name, declared.kind.checked(name, value))

    def refuse_all_but(self, honoured: Collection[str], user: str, remedies: Mapping[str, str] | None = None) -> None:
        """Raises an OptionError if an option that `user` does not honour differs from its default.

        A back end lists what it honours, so that an option that is added later is refused rather than ignored.
        """
        given = (name for name, declared in self.declarations().items() if getattr(self, name) != declared.default)
        if refused := [name for name in given if name not in honoured]:
            remedy = (remedies or {}).get(refused[0], "Leave that out.")
            raise OptionError(f"{user} cannot honour {', '.join(refused)}. {remedy}", option=refused[0])


def options_of(kind: type[AnyOptions], given: Mapping[str, Any]) -> AnyOptions:
    """Makes checked options from a user's keywords, in which None stands for the default."""
    names = kind.declarations().keys()
    if unknown := given.keys() - names:
        raise OptionError(f"{min(unknown)!r} is not an option here. They are: {', '.join(names)}.", option=min(unknown))
    return kind(**{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    """The options of every function that takes a model's path."""

    experts: PathLike | None = option(None, PathOrText("PATH"), "Take the routed experts from this second source.")
    overlay: Mapping[str, PathLike] | None = option(None, Overlay("GLOB=PATH"), "Take those tensors from PATH.")
    config: PathLike | None = option(None, PathOrText("PATH"), "Take the config and the tokenizer from here.")
    select: str | None = option(None, ValueKind("WORD"), "Choose among several models, such as Q4_K_M or safetensors.")
    overrides: Mapping[str, Any] | None = option(
        None, Dictionary("NAME=VALUE"), "Replace a config field. A JSON object will do too."
    )
    revision: str | None = option(None, ValueKind("NAME"), "A branch, tag or commit on the Hub.")
    lora: PathLike | None = option(None, PathOrText("PATH"), "Apply a LoRA adapter: a PEFT folder, or a GGUF.")
    mmproj: PathLike | None = option(
        None, PathOrText("PATH"), "Take the vision tower from here, where it is not found by itself; or none."
    )


_THREADS = (Whole(1, 1024), "By default, one for each physical core that may be used.")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(SourceOptions):
    """The options of `convert`."""

    type: str | None = option(
        None, ValueKind("TYPE"), "By default, each tensor keeps its type where the format allows it."
    )
    experts_type: str | None = option(None, ValueKind("TYPE"), "A type of their own for the routed experts.")
    format: str | None = option(
        None, OneOf("gguf", "safetensors", "ktransformers"), "Needed only for ktransformers' merged layout."
    )
    imatrix: PathLike | None = option(
        None, PathOrText("FILE"), "An importance matrix from `hybridload imatrix` or llama-imatrix."
    )
    split_size: int | str | None = option(None, Size("SIZE"), "Write several files of at most this size, such as 40G.")
    pre_tokenizer: str | None = option(
        None, ValueKind("NAME"), "llama.cpp's name for a split rule that is not recognised."
    )
    threads: int | None = option(None, *_THREADS)
    force: bool = option(False, ValueKind(), "Replace a model that is already at the destination.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(SourceOptions):
    """The options of `load`, and of everything else that runs a model."""

    device: str = option("auto", Device("DEVICE"), "auto, cpu, cuda, cuda:N, or several GPUs as in cuda:0,1.")
    backend: str = option(
        "auto", OneOf("auto", "native", "llama.cpp"), "native is the CPU alone. llama.cpp runs families that we lack."
    )
    cluster: str | None = option(
        None, ClusterAddress("ADDRESS"), "Split the layers among the machines of a Ray cluster: auto, or HOST:PORT."
    )
    threads: int | None = option(None, *_THREADS)
    context: int | None = option(None, Tokens(1, 2**31), "Such as 8192 or 8k. By default 32k, or more if it fits.")
    parallel: int | None = option(None, Whole(1, 256), "The most requests that run at once. By default 8, if they fit.")
    conversations: int | None = option(
        None, Whole(1, 1024), "Make room for N conversations, a whole context each. By default they share the cache."
    )
    ram: int | str | None = option(None, Size("SIZE"), "A budget such as 12G. Experts beyond it stream from disk.")
    vram: int | str | Sequence[int | str] | None = option(
        None, Sizes("SIZE"), "A budget for each GPU. Repeat it to give each its own."
    )
    kv_type: str = option("F16", OneOf("F16", "Q8_0"), "Q8_0 halves the KV cache.")
    cache_dir: PathLike | None = option(
        None, PathOrText("FOLDER"), "Keep the prompt cache on disk here. chat and serve use the user's cache folder."
    )
    cache_size: int | str | None = option(
        None, Size("SIZE"), "Its cap, by default 10G or a tenth of the free space. 0 turns it off."
    )
    quant: str | None = option(None, ValueKind("TYPE"), "Quantize float weights while loading, such as to Q8_0.")
    draft: PathLike = option(
        "auto", PathOrText("PATH"), "Speculate with auto, mtp, ngram, an Eagle3 head, an assistant or a model; or none."
    )
    draft_vocab: PathLike | None = option(
        None, PathOrText("FILE"), "Draft only frequent tokens: those in CPM.cu's .pt, or in a text."
    )
    sparse: bool = option(True, Switch(), "Follow MiniCPM4's sparse_config, or keep attention dense.")
    chat_template: PathLike | None = option(
        None, PathOrText("FILE"), "A Jinja template to use in place of the model's."
    )
    # Not a keyword: for one of a server's several models, the most bytes that it may take on "cpu" and on each GPU.
    shared_budget: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        if self.backend == "torch":
            raise OptionError(
                "There is no backend='torch'. Leave `backend` (--backend) out, which runs the same kernels. "
                "For a model in PyTorch, use hybridload.load_transformers.",
                option="backend",
            )
        super().__post_init__()
        if self.backend == "native":  # another way to say device="cpu", so that no other code has to ask for it
            if self.device.startswith("cuda"):
                raise OptionError("The native back end runs on the CPU only. Leave `backend` out.", option="backend")
            object.__setattr__(self, "device", "cpu")
        if self.draft_vocab is not None and self.draft in ("auto", "none", "ngram"):
            message = "`draft_vocab` narrows a draft's head, so `draft` must be 'mtp', an Eagle3 head or a model."
            raise OptionError(message, option="draft_vocab")
        if self.cluster and self.has_disk_cache:
            message = "On a cluster, each machine keeps its own KV cache, so none goes to disk. Leave out `cache_dir`."
            raise OptionError(message, option="cache_dir")
        if self.device.startswith("cuda"):
            self.check_vram_for(len(self.gpu_numbers) or 1, f"device={self.device!r} names")

    @property
    def cache_cap(self) -> int | None:
        """The bytes of `cache_size`, if it was given."""
        return None if self.cache_size is None else parse_size(self.cache_size, "cache_size")

    @property
    def has_disk_cache(self) -> bool:
        """Whether the prompt cache goes on to disk."""
        return self.cache_dir is not None and self.cache_cap != 0

    @property
    def gpu_numbers(self) -> list[int]:
        """The numbers of the GPUs that `device` names, in its order."""
        return _gpu_numbers(self.device)

    @property
    def vram_sizes(self) -> list[int]:
        """The bytes of each size in `vram`."""
        sizes: Any = self.vram if isinstance(self.vram, list) else [self.vram]
        return [parse_size(size, "vram") for size in sizes if size is not None]

    def check_vram_for(self, gpus: int, source: str) -> None:
        """Raises an OptionError unless `vram` suits that many GPUs. `source` says where the count is from."""
        if (count := len(self.vram_sizes)) not in (0, 1, gpus):
            raise OptionError(
                f"`vram` has {count} sizes, and {source} {gpus} GPU(s). Give one size for each, in the order of "
                "device='cuda:0,1', or one for all.",
                option="vram",
            )

    def vram_of(self, gpu: str) -> int | None:
        """Returns the budget that was set for a GPU such as "cuda:1", if any."""
        if len(sizes := self.vram_sizes) < 2:
            return next(iter(sizes), None)
        return dict(zip(self.gpu_numbers or range(len(sizes)), sizes))[_gpu_numbers(gpu)[0]]

    def refuse_all_but(self, honoured: Collection[str], user: str, remedies: Mapping[str, str] | None = None) -> None:
        """A back end that cannot draft honours draft="none"."""
        super().refuse_all_but([*honoured, "draft"] if self.draft == "none" else honoured, user, remedies)


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Options):
    """The options of one reply. These defaults hold where the model has none of its own."""

    max_new_tokens: int | None = option(
        None, Tokens(0), "By default, the model's own limit, or else the context.", short_flag="-n"
    )
    thinking_budget: int | None = option(None, Tokens(0), "End the thinking after this many tokens, and answer.")
    temperature: float = option(
        0.0, Number(0, 1000), "0 always takes the likeliest token. By default the model's own, or 0.8."
    )
    top_p: float = option(1.0, Number(0, 1), "Sample from the likeliest tokens that add up to this probability.")
    top_k: int = option(0, Whole(0, 2**31 - 1), "Sample from so many of the likeliest tokens. 0 keeps all.")
    min_p: float = option(0.0, Number(0, 1), "Drop the tokens below this share of the top probability.")
    repetition_penalty: float = option(1.0, Number(0.001, 1000), "Above 1, weakens tokens of the prompt and the reply.")
    presence_penalty: float = option(0.0, Number(-1000, 1000), "Taken from the logit of each token in the reply.")
    frequency_penalty: float = option(
        0.0, Number(-1000, 1000), "Taken from a logit for each time that its token is in the reply."
    )
    repeat_last_n: int = option(
        -1, Tokens(-1, 2**31 - 1), "The penalties look at only so many of the latest tokens. -1 is all."
    )
    logit_bias: Mapping[int, float] | None = option(None, ValueKind())  # checked once the vocabulary is known
    logprobs: int | None = option(None, Whole(0))  # how many of the likeliest tokens to list beside each
    seed: int | None = option(None, Whole(-(2**63), 2**64), "Makes sampling repeatable.")
    stop: Sequence[str] = option((), Texts("TEXT"), "End the answer before this text.")
    ignore_eos: bool = option(False, ValueKind(), "Go on past the model's end token.")
    schema: Mapping[str, Any] | type | str | None = option(None, ValueKind())  # a JSON schema, or a pydantic class
    regex: str | None = option(None, ValueKind())
    grammar: str | None = option(None, ValueKind())  # Lark or GBNF
    cache_salt: str | None = option(None, Text())  # only replies with the same one share cached tokens
    cache_prompt: bool = option(True, Switch())  # False reuses no cached token, and leaves none

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(given := self._constraints()) > 1:
            raise OptionError(f"A reply can follow `{given[0]}` or `{given[1]}`, but not both.", option=given[1])

    def _constraints(self) -> list[str]:
        return [name for name in ("schema", "regex", "grammar") if getattr(self, name) is not None]

    @property
    def output(self) -> tuple[str, Any] | None:
        """The option that the answer has to fit, and its value."""
        return next(((name, getattr(self, name)) for name in self._constraints()), None)
