"""draft="mtp": the model's own multi-token prediction (MTP) layer, from its files or from a side file."""

from collections.abc import Iterator

import numpy as np

from hybridload.architecture.decoder import Decoder, final_aux_layer
from hybridload.architecture.mtp_spec import MtpModel
from hybridload.architecture.spec import Spec
from hybridload.architecture.tensors import EMBEDDING, HEAD
from hybridload.checkpoint.assembly import Assembly
from hybridload.checkpoint.mtp_layer import mtp_in, own_mtp
from hybridload.checkpoint.opened import Checkpoint
from hybridload.checkpoint.parts import Parts
from hybridload.checkpoint.source import Source, read_source
from hybridload.errors import SourceNotFoundError, UnsupportedError, ValidationError, listed
from hybridload.families import all_families
from hybridload.program.operations import Program
from hybridload.schema.table import Table
from hybridload.sources import filesets, hub, local
from hybridload.sources.resolve import parse
from hybridload.speculative.draft import Target, tokens_in_use
from hybridload.speculative.draft_heads import HeadDraft, record_lookup

_OTHER_DRAFTS = "Use another `draft`: 'ngram', an Eagle3 head or a smaller model."


class MtpDraft(HeadDraft):
    """An MTP layer, which reads the model's last hidden state, and borrows the embedding and head that it lacks."""

    def __init__(self, parts: Parts, target: Target) -> None:
        token_ids = np.arange(tokens_in_use(parts.spec.vocabulary, target.checkpoint))
        assert isinstance(parts.spec, MtpModel)
        aux_layers = (final_aux_layer(target.parts.spec, normalized=parts.spec.reads_normalized),)
        super().__init__(parts, token_ids, target, aux_layers)

    def _record(self, parts: Parts) -> list[tuple[Program, Program]]:
        return [record_mtp(parts.spec, parts.table)]


def record_mtp(spec: Spec, table: Table) -> tuple[Program, Program]:
    """Records the layer's lookup and forward pass, whose output has the form of its input."""
    assert isinstance(spec, MtpModel)
    decoder = Decoder(spec, table, range(1))
    embedded, x = decoder.ops.input(spec.hidden + spec.state_width).cut(spec.hidden, spec.state_width)
    x, _ = decoder.run_layers(spec.fusion.forward(decoder.scope(0), embedded, x), ())
    decoder.logits(normalized := decoder.for_head(x))
    output = normalized if spec.reads_normalized else x
    return record_lookup(table, spec.state_width), decoder.ops.program(output, logit_rows=True)


def _check_family(model: Assembly) -> None:
    family = model.identity.family
    if family and not family.mtp:
        known = listed((each.name for each in all_families() if each.mtp), most=100)
        raise UnsupportedError(
            f"{model.name} is a {family.name} model, for which no multi-token prediction layer is supported. "
            f"They are for {known}. {_OTHER_DRAFTS}",
            option="draft",
        )


def side_files(model: Assembly, revision: str | None, headers_only: bool) -> Iterator[Source]:
    """The MTP side files beside the model, and then one from its repository."""
    main = model.sources[0]
    beside = [] if main.files.remote_headers else local.in_folder(model.name, main.folder).sets
    for files in filesets.mtp_files(beside, main.files):
        yield read_source(main.folder, files)
    repo_id = parse(model.name)[0]
    if isinstance(repo_id, str) and (fetched := hub.fetch_mtp_file(repo_id, revision, main.files, headers_only)):
        yield read_source(*fetched)


def _candidates(model: Assembly, revision: str | None, headers_only: bool) -> Iterator[Assembly | None]:
    yield own_mtp(model)
    for source in side_files(model, revision, headers_only):
        source.findings.raise_unreadable()
        yield mtp_in(source, model)


def _to_run(mtp: Assembly) -> Parts:
    """A sound layer's weights, without the copies of the embedding and output matrix that a checkpoint may have."""
    if mtp.findings.problems:
        problems = [*mtp.findings.problems, f"Use the files that belong to this model. Or: {_OTHER_DRAFTS}"]
        raise ValidationError.of(mtp.name, problems, option="draft")
    family, parts = mtp.identity.family, Checkpoint(mtp).parts.without(EMBEDDING)
    return parts if family and family.mtp and family.mtp.has_own_head else parts.without(HEAD)


def find_mtp(model: Assembly, revision: str | None, *, headers_only: bool = False) -> Parts:
    """Finds the model's MTP layer: in its own files, in a side file beside them, or in its repository."""
    _check_family(model)
    unfit = []
    for each in filter(None, _candidates(model, revision, headers_only)):
        if each.is_whole:
            return _to_run(each)
        unfit.append(each)
    if unfit:
        return _to_run(unfit[0])
    raise SourceNotFoundError(
        f"{model.name} has no multi-token prediction layer, and no side file (mtp-*.gguf, mtp.safetensors) has one. "
        f"Give `draft` the path of such a side file, or convert the original model. Or: {_OTHER_DRAFTS}",
        option="draft",
    )


def present_mtp(model: Assembly) -> Parts | None:
    """The MTP layer that came with the model, if any. It downloads nothing, and tries no side file of another name."""
    family = model.identity.family
    return _to_run(mtp) if family and family.mtp and (mtp := own_mtp(model)) else None


def mtp_from(side_file: Source, model: Assembly) -> Parts:
    """Reads the model's MTP layer from a side file that the user has named."""
    _check_family(model)
    if not (mtp := mtp_in(side_file, model)):
        problem = f"It has no layer that could follow those of {model.name}. Use the side file of this model."
        raise ValidationError.of(f"The draft {side_file.label}", [problem], path=side_file.path)
    return _to_run(mtp)
