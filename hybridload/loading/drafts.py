"""Opens a draft through the same loader as its target, and makes sure that the two fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hybridload.checkpoint.checkpoint import Checkpoint, open_whole
from hybridload.checkpoint.parts import Parts
from hybridload.checkpoint.survey import SourceOptions
from hybridload.decoder.decoder import Decoder
from hybridload.decoder.eagle import EagleDecoder
from hybridload.errors import ValidationError
from hybridload.generation.drafts import Draft, ModelDraft, NgramDraft
from hybridload.generation.eagle import EagleDraft
from hybridload.loading.devices import Placement
from hybridload.loading.runtime import Runtime
from hybridload.options import LoadOptions
from hybridload.planning import footprint
from hybridload.planning.plan import NO_GUEST, Guest, Tier
from hybridload.schema.blocks import Eagle, Spec
from hybridload.schema.tensors import EMBEDDING, HEAD
from hybridload.text.tokenizer import Tokenizer

# Overrides that are about positions, and so hold for a draft as for its target.
_SHARED_OVERRIDES = ("rope_scaling", "rope_parameters", "max_position_embeddings", "original_max_position_embeddings")


@dataclass(frozen=True)
class DraftSource:
    start: Callable[[Runtime], Draft | None]  # given the target's runtime
    guest: Guest = NO_GUEST
    tapped: tuple[int, ...] = ()  # the target's layers whose input it needs


def _beside(target: Runtime, parts: Parts) -> Runtime:
    """A draft runs on the CPU, on its target's threads, and is never streamed."""
    plan = replace(target.plan, device="cpu", gpu=Tier(), disk=Tier(), gpu_layers=0)
    return Runtime(parts, footprint.weigh(parts), plan, Placement(target.placement.backend), target.machine)


def _guest(parts: Parts, kv_type: str) -> Guest:
    weights = footprint.weigh(parts)
    fixed = weights.dense + weights.experts + footprint.scratch_bytes(parts.spec, 0)
    return Guest(fixed, lambda context: footprint.sequence_bytes(parts.spec, context, kv_type))


def _vocabulary_difference(ours: Tokenizer, theirs: Tokenizer) -> str | None:
    """Models of one series differ in their last few added tokens, which does no harm."""
    for index in range(min(ours._size, theirs._size)):
        first, second = ours._pipeline.id_to_token(index), theirs._pipeline.id_to_token(index)
        if (
            first != second
            and not (index in ours._added and index in theirs._added)
            and index not in ours._settings.unused_ids
        ):
            if index not in theirs._settings.unused_ids:
                return f"token {index} is {second!r} in the draft ({theirs._size:,} tokens) and {first!r} in the target ({ours._size:,})"
    if abs(ours._size - theirs._size) > 1024:
        return f"the draft has {theirs._size:,} tokens and the target {ours._size:,}"
    return None


def _model_source(draft: Checkpoint, target: Checkpoint, kv_type: str) -> DraftSource:
    parts, name = draft._parts, draft._assembly.name
    if difference := _vocabulary_difference(target.tokenizer, draft.tokenizer):
        problem = f"Its vocabulary is not that of {target._assembly.name}: {difference}. Use a draft of the same series, or 'ngram'."
        raise ValidationError.of(f"The draft {name}", [problem], path=name)

    def start(runtime: Runtime) -> Draft:
        backend = _beside(runtime, parts).backend(lambda ops: Decoder(ops, parts.spec, runtime.plan.context).run())
        return ModelDraft(backend, min(parts.spec.vocabulary, runtime.parts.spec.vocabulary))

    return DraftSource(start, _guest(parts, kv_type))


def _eagle_problems(parts: Parts, eagle: Eagle, target: Spec, tapped: tuple[int, ...]) -> list[str]:
    spec, borrows_head = parts.spec, parts.supply[HEAD] == [None]
    facts = {
        "It reads features {} wide, and the target's are {}": (eagle.target_hidden, target.hidden),
        "Its vocabulary has {} tokens, and the target's {}": (spec.vocabulary, target.vocabulary),
    }
    if borrows_head or parts.supply[EMBEDDING] == [None]:
        facts["It is {} wide, but borrows matrices from a target that is {} wide"] = (spec.hidden, target.hidden)
    if borrows_head:
        facts["It has no head for its {} tokens, and the target's head has {}"] = (eagle.vocabulary, target.vocabulary)
    problems = [text.format(*values) for text, values in facts.items() if values[0] != values[1]]
    if not all(0 <= layer < len(target.layers) for layer in tapped):
        problems.append(f"It taps the layers {list(tapped)}, and the target has {len(target.layers)}")
    if not problems and not all(0 <= each < target.vocabulary for each in EagleDecoder.target_ids(parts)):
        problems.append(f"Its d2t names tokens outside the target's {target.vocabulary}")
    return [f"{problem}. Use the head that was trained for this model." for problem in problems]


def _eagle_source(draft: Checkpoint, eagle: Eagle, target: Parts, kv_type: str) -> DraftSource:
    parts, depth, name = draft._parts, len(target.spec.layers), draft._assembly.name
    tapped = eagle.tapped or (2, depth // 2, depth - 3)
    if problems := _eagle_problems(parts, eagle, target.spec, tapped):
        raise ValidationError.of(f"The draft {name}", problems, path=name)
    borrowed = {(part, 0): target.view(part) for part in (EMBEDDING, HEAD) if parts.supply[part] == [None]}
    parts = replace(parts, replaced=borrowed, spec=replace(parts.spec, residual_scale=target.spec.draft_residual_scale))

    def start(runtime: Runtime) -> Draft:
        own, context = _beside(runtime, parts), runtime.plan.context
        from_target = own.backend(lambda ops: EagleDecoder(ops, parts.spec, context).from_target())
        from_itself = own.backend(lambda ops: EagleDecoder(ops, parts.spec, context).from_itself())
        return EagleDraft(from_target, from_itself, EagleDecoder.target_ids(parts), target.spec.draft_feature_scale)

    return DraftSource(start, _guest(parts, kv_type), tapped)


def draft_source(target: Checkpoint, options: LoadOptions) -> DraftSource:
    if options.draft is None:
        return DraftSource(lambda _: None)
    if options.draft == "ngram":
        return DraftSource(lambda _: NgramDraft())
    overrides = {name: value for name, value in (options.overrides or {}).items() if name in _SHARED_OVERRIDES}
    draft = open_whole(options.draft, SourceOptions(overrides=overrides))
    if eagle := draft._parts.spec.eagle:
        return _eagle_source(draft, eagle, target._parts, options.kv_type)
    return _model_source(draft, target, options.kv_type)
