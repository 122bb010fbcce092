"""Opens the kind of draft that the option `draft` names."""

import logging
from collections.abc import Callable

from hybridload.backends.interface import States
from hybridload.checkpoint.assembly import Assembly
from hybridload.checkpoint.mtp_layer import is_side_file, named_side_file
from hybridload.checkpoint.opened import Checkpoint
from hybridload.checkpoint.parts import Parts
from hybridload.checkpoint.scan import scan
from hybridload.errors import BudgetError, HybridLoadError, OptionError
from hybridload.options import LoadOptions, SourceOptions
from hybridload.planning.plan import Plan
from hybridload.planning.planner import AGENT_CONTEXT, wished_capacity
from hybridload.speculative.assistant import AssistantDraft, find_assistant
from hybridload.speculative.draft import Draft, Target
from hybridload.speculative.draft_model import ModelDraft
from hybridload.speculative.drafter import Drafter
from hybridload.speculative.eagle import EagleDraft
from hybridload.speculative.fr_spec import frequent_tokens
from hybridload.speculative.mtp import MtpDraft, find_mtp, mtp_from, present_mtp
from hybridload.speculative.policy import LookupPolicy
from hybridload.utils import PathLike, user_path

log = logging.getLogger(__name__)

# Overrides that are about positions, and so hold for a draft as for its target.
_SHARED_OVERRIDES = ("rope_scaling", "rope_parameters", "max_position_embeddings", "original_max_position_embeddings")
_SLOT_SHARE = 0.1  # of the GPUs' room for experts, which "auto" may give a draft where they lack some experts anyway


def open_draft(
    checkpoint: Checkpoint, parts: Parts, options: LoadOptions, *, headers_only: bool = False
) -> Draft | None:
    """Opens `options.draft`, if that has weights, and checks that it suits the model that will run with `parts`.

    With `headers_only`, no weights are downloaded or read, so the result is only good for a plan.
    """

    def with_quant(own: Parts) -> Parts:
        if not options.quant:
            return own
        from hybridload.quantization.in_memory import as_if_quantized, quantized

        return as_if_quantized(own, options.quant) if headers_only else quantized(own, options)

    if options.draft in ("none", "ngram") or parts.spec.head:
        return None
    frequent = None if options.draft_vocab is None else frequent_tokens(user_path(options.draft_vocab), checkpoint)
    target = Target(checkpoint, parts, frequent, wished_capacity(options, context=1).sequences, headers_only)
    model, family = checkpoint.assembly, checkpoint.assembly.identity.family
    has_assistant = family and family.has_assistant

    def scanned(path: PathLike) -> Assembly:
        overrides = {name: value for name, value in (options.overrides or {}).items() if name in _SHARED_OVERRIDES}
        return scan(path, SourceOptions(overrides=overrides), to_run=True, headers_only=headers_only)

    def in_files(assembly: Assembly) -> Draft:
        if is_side_file(assembly.sources[0]):
            return MtpDraft(with_quant(mtp_from(assembly.sources[0], model)), target)
        if assembly.findings.refusals:
            raise assembly.error()
        draft = Checkpoint(assembly) if headers_only else Checkpoint(assembly).read_tokenizer_fields()
        if draft.parts.spec.head:
            raise OptionError(f"{draft.name} embeds or reranks texts, and cannot be a draft.", option="draft")
        if draft.parts.spec.eagle:
            return EagleDraft(draft.name, with_quant(draft.parts), target)
        if draft.parts.spec.backbone_hidden:
            return AssistantDraft(draft.name, with_quant(draft.parts), target)
        return ModelDraft(draft, with_quant(draft.parts), target)

    if options.draft == "auto":
        try:
            if has_assistant and (side_file := named_side_file(model.sources[0])).is_file():
                return in_files(scanned(side_file))
            layer = present_mtp(model)
            return MtpDraft(with_quant(layer), target) if layer else None
        except HybridLoadError as error:
            log.info("The multi-token prediction layer is not used. %s", str(error))
            return None
    if options.draft != "mtp":
        return in_files(scanned(options.draft))
    if has_assistant:
        return in_files(find_assistant(model, options.revision, headers_only=headers_only))
    return MtpDraft(with_quant(find_mtp(model, options.revision, headers_only=headers_only)), target)


def _losses(plan: Plan) -> list[int]:
    """What a lack of memory has cost a plan, in measures of which less is better."""
    gpus = [stage.gpu for stage in plan.stages if stage.gpu]
    needs_ram = any(each.slots < each.experts for each in gpus), not all(each.keeps_all for each in gpus)
    return [
        not plan.tower,
        plan.disk.experts,
        *needs_ram,
        -plan.gpu_layers,
        -plan.chunk,
        -min(plan.context, AGENT_CONTEXT),
    ]


def _gpu_slots(plan: Plan) -> int:
    return sum(stage.gpu.slots for stage in plan.stages if stage.gpu)


def if_worth_its_room(
    draft: Draft | None, options: LoadOptions, plan_with: Callable[[Draft | None], Plan]
) -> Draft | None:
    """Drops a draft that "auto" chose, unless it fits on the last device and needs no slower tier for the experts."""
    if not draft or options.draft != "auto":
        return draft
    plain = plan_with(None)
    try:
        plan = plan_with(draft)
    except BudgetError:
        return None
    loses = any(ours > theirs for ours, theirs in zip(_losses(plan), _losses(plain)))
    crowds_gpus = _gpu_slots(plan) < (1 - _SLOT_SHARE) * _gpu_slots(plain)
    return draft if plan.stages[-1].has_draft and not (loses or crowds_gpus) else None


def drafter_for(draft: Draft | None, options: LoadOptions, plan: Plan, states: States) -> Drafter | None:
    """Joins a started draft, if there is one, with the lookup, if the option asks for that."""
    if options.draft == "none":
        return None
    policy = LookupPolicy(is_recurrent=not states.rewind_limit, is_on_disk=plan.disk.experts > 0)
    return Drafter(draft, policy, looks_up=options.draft in ("auto", "ngram"))
