"""Reads a LoRA adapter in PEFT's format: its config, and its tensors in each writer's layout."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hybridload.architecture.tensors import EMBEDDING, HEAD
from hybridload.checkpoint.lora.adapter_weights import AdapterWeights, lora_of, matrix_shape
from hybridload.checkpoint.parts import find_entry
from hybridload.checkpoint.source import other_modalities, plain_names
from hybridload.formats.stored import StoredTensor
from hybridload.schema.config import Config
from hybridload.schema.table import Entry
from hybridload.views import Lora, View

_LAYOUT, _UNSLOTH_DETAILS = "lora_B_layout", "unsloth_fused_expert_lora"
_RANK_MAJOR, _GROUPED = "rank_major", "grouped_by_expert"
# The older Unsloth ran these parameters of these model types itself. All others ran on PEFT's code, in PEFT's order.
_UNSLOTH_PARAMETERS = ("gate_up_proj", "down_proj")
_UNSLOTH_MODEL_TYPES = {
    *("deepseek_v3", "ernie4_5_moe", "gemma4", "glm4_moe", "glm4_moe_lite", "gpt_oss", "lfm2_moe", "mixtral"),
    *("qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
}
# These steer training, or choose the modules, which the tensors' names show as well.
_HARMLESS = {
    *("base_model_name_or_path", "revision", "inference_mode", "runtime_config"),
    *("unsloth_training_method", "unsloth_load_in_4bit"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "lora_dropout", "fan_in_fan_out"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),  # see init_lora_weights
}
# The others, such as PiSSA, OLoRA and LoftQ, change the base's own weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_PREFIX = "base_model.model."
_LORA_NAME = re.compile(r"(?P<module>.*?)(?P<inner>(\.base_layer)*)\.lora_(?:embedding_)?(?P<side>[AB])(\.weight)?")
_ORIGINAL = re.compile(r"\.(base_layer|original_module)(?=\.)")  # the module that PEFT has wrapped
# A module of stacked experts has these parameters. PEFT wraps it once for each that it adapts, in this order.
_STACKS = ("gate_up_proj", "up_proj", "down_proj")

_Pair = dict[str, StoredTensor]  # lora_A under "a", and lora_B under "b"


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _stated_layouts(fields: Mapping[str, Any], parameter: str) -> list[Any]:
    """What a config says of one parameter's lora_B. Unsloth writes it in up to three places."""
    details = _object(fields.get(_UNSLOTH_DETAILS))
    places = fields, details, _object(_object(details.get("parameters")).get(parameter))
    return [place[_LAYOUT] for place in places if place.get(_LAYOUT) is not None]


class ExpertLayouts:
    """Tells from an adapter's config how its LoRAs of stacked experts are laid out, and complains where that is open.

    A parameter's experts share one pair: lora_A is [experts * rank, in] and lora_B is [out, experts * rank]. Each
    expert's rows of lora_A always lie together. The programs that train them differ in two ways:

    PEFT gives column j of lora_B to expert j % experts ("rank_major"). Before 2026.9.6, Unsloth gave it to expert j //
    rank ("grouped_by_expert"). The shapes are the same.

    Before 0.19.1, PEFT took a stack for [experts, in, out]. Where it is [experts, out, in], the LoRA is thus that of
    the transposed matrix. The shapes show that unless the matrix is square.
    """

    FIELDS = (_LAYOUT, _UNSLOTH_DETAILS, "auto_mapping", "peft_version")

    def __init__(self, config: Config, model_types: Collection[str]) -> None:
        """`model_types` are those of the base model's family."""
        self._config, self._auto_mapping = config, _object(config.values.get("auto_mapping"))
        self._is_unsloth_family = not _UNSLOTH_MODEL_TYPES.isdisjoint(model_types)
        for fields in (config.values, self._auto_mapping):
            if (layout := _object(fields.get(_UNSLOTH_DETAILS)).get("lora_A_layout")) not in (None, _GROUPED):
                config.complain(f"has lora_A_layout = {layout!r:.60}, which is not supported", config.WITHOUT_SUPPORT)

    def is_grouped_by_expert(self, parameter: str) -> bool:
        """Whether each expert's columns of lora_B lie together, for a parameter such as "down_proj"."""
        config = self._config
        stated = _stated_layouts(config.values, parameter) or _stated_layouts(self._auto_mapping, parameter)
        if not stated:
            is_unsloths = bool(self._auto_mapping.get("unsloth_fixed"))
            if is_grouped := is_unsloths and self._is_unsloth_family and parameter in _UNSLOTH_PARAMETERS:
                config.note(f"{config.origin} is from Unsloth and has no {_LAYOUT}, so it is read as {_GROUPED!r}.")
            return is_grouped
        if stated[0] not in (_RANK_MAJOR, _GROUPED) or any(each != stated[0] for each in stated):
            config.complain(
                f"gives {parameter} the {_LAYOUT} {' and '.join(dict.fromkeys(f'{each!r:.40}' for each in stated))}",
                f"Set it everywhere to {_RANK_MAJOR!r} (PEFT's order) or {_GROUPED!r} (Unsloth's before 2026.9.6). "
                "If the layers differ, merge the adapter with the program that made it.",
            )
        return bool(stated[0] == _GROUPED)

    def is_transposed(self, *, stack_is_in_by_out: bool) -> bool:
        """Whether the LoRA is that of the transposed matrix, by PEFT's version. For use where no shape tells."""
        numbers = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(self._config.values.get("peft_version")))
        version = tuple(map(int, numbers.groups())) if numbers else None
        if stack_is_in_by_out:  # as gpt-oss's, which only this one release exchanged
            return version == (0, 19, 0)
        if version is None:
            self._config.complain(
                "has no valid peft_version, and the adapted experts' matrices are square, so nothing tells whether "
                "lora_A takes their inputs",
                'Set "peft_version" there to the version that trained it. For an adapter from another program, set '
                '"0.19.1" if lora_A takes the inputs, and "0.18.0" if it has the outputs\' side.',
            )
        return version is not None and version < (0, 19, 1)


def _by_pattern(config: Config, name: str, read: Callable[[Config, str], float]) -> dict[re.Pattern[str], float]:
    section, patterns = config.section(config.block(name)), {}
    for pattern in section.values:
        try:
            patterns[re.compile(rf"(.*\.)?({pattern})")] = read(section, pattern)
        except (re.error, RecursionError, OverflowError):
            config.complain(f"has {pattern!r:.60} in {name}, which is no regular expression")
    return patterns


def _first_match(patterns: dict[re.Pattern[str], float], module: str, default: float) -> float:
    return next((value for pattern, value in patterns.items() if pattern.fullmatch(module)), default)


class PeftConfig:
    """The ranks, scales and layouts of a PEFT adapter. Its problems are reported to the `Config` that it reads."""

    def __init__(self, config: Config, model_types: Collection[str]) -> None:
        """`model_types` are those of the base model's family."""
        config.only("peft_type", "LORA")
        config.only("task_type", "CAUSAL_LM")
        config.only("init_lora_weights", *_PLAIN_STARTS)
        self._rank, self._alpha = config.integer("r", 8), config.number("lora_alpha", 8, zero=True)
        self._ranks = _by_pattern(config, "rank_pattern", Config.integer)
        self._alphas = _by_pattern(config, "alpha_pattern", lambda section, name: section.number(name, zero=True))
        self._is_rank_stabilized = config.flag("use_rslora")
        self._parameters = config.items("target_parameters", str)
        self.expert_layouts = ExpertLayouts(config, model_types)
        if config.get("peft_type", None) in (None, "LORA"):
            config.refuse(*sorted(config.values.keys() - config.asked - _HARMLESS - {*ExpertLayouts.FIELDS}))

    def rank(self, module: str) -> int:
        """The rank for a module or a parameter, given by its full name."""
        return int(_first_match(self._ranks, module, self._rank))

    def scale(self, module: str) -> float:
        """The scale for a module or a parameter: alpha / rank, or with rsLoRA alpha / sqrt(rank)."""
        rank = self.rank(module)
        return _first_match(self._alphas, module, self._alpha) / (math.sqrt(rank) if self._is_rank_stabilized else rank)

    def targets(self, parameter: str) -> bool:
        """Whether `target_parameters` names this parameter."""
        return any(f".{parameter}".endswith(f".{target}") for target in self._parameters)


class _StoredLora(NamedTuple):
    """The lora_A and lora_B that adapt one parameter, as they are stored."""

    entry: Entry
    item: int | None  # the expert's number, where experts are adapted one by one
    parameter: str  # its name in its module: "weight", or one of _STACKS
    a: StoredTensor
    b: StoredTensor
    rank: int
    scale: float

    @property
    def is_stack(self) -> bool:
        return self.entry.parts[0].is_expert and self.item is None


def _are_transposed(stacks: Sequence[_StoredLora], layouts: ExpertLayouts) -> bool:
    """Whether the LoRAs of stacked experts are those of the transposed matrices. A writer treats all stacks alike."""
    for stack in stacks:
        rows, columns = matrix_shape(stack.entry)
        if rows != columns:
            return (stack.a.shape[1:], stack.b.shape[:1]) == ((rows,), (columns,))
    return layouts.is_transposed(stack_is_in_by_out=stacks[0].entry.transform.transposed)


def _add_stack(weights: AdapterWeights, lora: _StoredLora, *, is_grouped: bool, is_transposed: bool) -> None:
    """Cuts the LoRA of stacked experts into one for each expert. `ExpertLayouts` explains the two flags."""
    entry, _, _, a, b, rank, scale = lora
    count, (rows, columns) = entry.parts[0].count, matrix_shape(entry)[:: -1 if is_transposed else 1]
    if not weights.fit(entry, (a, (count * rank, columns)), (b, (rows, count * rank))):
        return
    by_expert = {}
    for item in range(count):
        together, in_turns = range(item * rank, (item + 1) * rank), range(item, count * rank, count)
        own = Lora(
            lora_a=View.of(a).take(together),
            lora_b=View.of(b).take_columns(together if is_grouped else in_turns),
            scale=scale,
        )
        by_expert[item] = own.transpose() if is_transposed else own
    weights.add(entry, by_expert)


def _add_matrix(weights: AdapterWeights, lora: _StoredLora) -> None:
    entry, item, _, a, b, rank, scale = lora
    rows, columns = matrix_shape(entry)
    if entry.parts[0].name == EMBEDDING:
        if weights.fit(entry, (a, (rank, rows)), (b, (columns, rank))):
            weights.add(entry, {0: lora_of(a, b, scale).transpose()})
    else:
        weights.add_matrix(entry, item, a, b, rank, scale)


def _loras_of(
    weights: AdapterWeights, config: PeftConfig, module: str, by_depth: dict[int, _Pair]
) -> Iterator[_StoredLora]:
    """One module's LoRAs. `module` is without the prefixes of wrappers, which the config's patterns see."""
    outermost_first = [by_depth[depth] for depth in sorted(by_depth)]
    match = _LORA_NAME.fullmatch(outermost_first[0]["a"].name.removeprefix(_PREFIX))
    own_name = match["module"] if match else module
    stacks = [name for name in _STACKS if f"{module}.{name}" in weights.table.entries]
    parameters = [name for name in stacks if config.targets(f"{own_name}.{name}")] if stacks else ["weight"]
    if len(parameters) != len(outermost_first):
        weights.refuse(outermost_first[0]["a"].name, "for which target_parameters names no matrix. Mend the config")
        return
    for parameter, pair in zip(reversed(parameters), outermost_first):
        key = f"{own_name}.{parameter}" if config.targets(f"{own_name}.{parameter}") else own_name
        if found := find_entry(weights.table, f"{module}.{parameter}"):
            yield _StoredLora(*found, parameter, pair["a"], pair["b"], config.rank(key), config.scale(key))
        elif f"{module}.{parameter}" not in weights.table.unused:
            weights.refuse_unknown(pair["a"].name)


def _save(weights: AdapterWeights, name: str, tensor: StoredTensor) -> None:
    """Adds a whole weight.

    A trained copy wins over the original module, which PEFT saves too for an embedding or head.
    """
    if (plain := _ORIGINAL.sub("", name)) == name:
        weights.saved[name.replace(".modules_to_save.", ".")] = tensor
        return
    weights.saved.setdefault(plain, tensor)
    entry = weights.table.named(plain, "hf")
    weights.overwrites_tied |= bool(entry and entry.parts[0].name in (EMBEDDING, HEAD))


def read_peft_adapter(weights: AdapterWeights, config: PeftConfig) -> None:
    """Reads the LoRAs and the whole weights of a PEFT adapter into `weights`."""
    source = weights.source
    wrapped = {name.removeprefix(_PREFIX): each for name, each in source.stored.items()}
    tensors, source.other_modalities = plain_names(wrapped), other_modalities(wrapped)
    if skipped := len(source.other_modalities):
        source.findings.add("note", f"{source.path} has {skipped:,} vision or audio tensors, which are not applied.")
    modules: dict[str, dict[int, _Pair]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        if match := _LORA_NAME.fullmatch(name):
            modules[match["module"]][match["inner"].count(".")][match["side"].lower()] = tensor
        elif ".lora_" in name:
            weights.refuse_kind(tensor.name)
        else:
            _save(weights, name, tensor)
    loras: list[_StoredLora] = []
    for module, by_depth in modules.items():
        if all(map(weights.are_paired, by_depth.values())):
            loras += _loras_of(weights, config, module, by_depth)
    for lora in loras:
        if not lora.is_stack:
            _add_matrix(weights, lora)
    if stacks := [lora for lora in loras if lora.is_stack]:
        layouts = config.expert_layouts
        is_transposed = _are_transposed(stacks, layouts)
        for lora in stacks:
            is_grouped = layouts.is_grouped_by_expert(lora.parameter)
            _add_stack(weights, lora, is_grouped=is_grouped, is_transposed=is_transposed)
