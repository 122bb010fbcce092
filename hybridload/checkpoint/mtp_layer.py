"""Finds a model's multi-token prediction (MTP) layer among the tensors of a source."""

import logging
from dataclasses import replace
from pathlib import Path

from hybridload.architecture.tensors import EMBEDDING, HEAD, build_table
from hybridload.checkpoint import validation
from hybridload.checkpoint.assembly import Assembly
from hybridload.checkpoint.opened import Checkpoint
from hybridload.checkpoint.parts import LAYER, match_tensors, mtp_names
from hybridload.checkpoint.source import Source, read_source
from hybridload.checkpoint.validation import stored_entries
from hybridload.schema.table import Convention
from hybridload.sources import local
from hybridload.sources.filesets import side_file_name

log = logging.getLogger(__name__)


def is_side_file(source: Source) -> bool:
    """Whether a source has MTP layers, and none of the model's own."""
    of_mtp = mtp_names(source, 1)
    return bool(of_mtp) and not any(LAYER.match(name) for name in source.tensors.keys() - of_mtp)


def mtp_in(source: Source, model: Assembly) -> Assembly | None:
    """Assembles a source's first MTP layer as a one-layer model, with its problems. None if there is no such layer."""
    identity, family = model.identity, model.identity.family
    assert family and identity.spec
    layers, name = len(identity.spec.layers), f"The multi-token prediction layer of {model.name}"
    if family.mtp and not source.is_sound:
        return Assembly(name, [source], identity, [], is_mtp_layer=True)
    if not (family.mtp and mtp_names(source, layers)):
        return None
    if not (spec := family.mtp.spec(identity.config(), identity.spec)):
        return None
    given: dict[Convention, dict[str, str]] = {"hf": {**family.mtp.hf}, "gguf": {**family.mtp.gguf}}
    names = {kind: {old: new.format(layers) for old, new in each.items()} for kind, each in given.items()}
    table = build_table(spec, family.mtp.naming or family.naming).renamed(names)
    copies = {EMBEDDING} if family.mtp.has_own_head else {EMBEDDING, HEAD}
    table.optional |= copies
    beginnings = tuple(names[source.convention].values())
    own = {name: tensor for name, tensor in source.tensors.items() if name.startswith(beginnings)}
    match = match_tensors(source, own, table)
    for part in copies:  # a converter may have padded them otherwise than the model's own
        if (copy := match.tensor_map[part][0]) and copy.tensor.shape != copy.entry.shape:
            match.tensor_map[part] = [None]
    entries = validation.stored_entries(match.tensor_map)
    problems = [*validation.shapes(identity, entries), *validation.unrunnable_types(entries)]
    problems += validation.open_layouts([source], identity.spec, is_mtp=True)
    if absent := validation.absent_tensors(table, match.tensor_map, source.convention):
        problems.append(f"{source.label} lacks {validation.folded(absent)}.")
    if surplus := [name for name in match.surplus if not name.endswith(("_vl", "_vl.bias"))]:  # those are for images
        problems.append(f"{source.label} has tensors with no place in it: {validation.folded(surplus)}.")
    mtp = Assembly(name, [source], replace(identity, spec=spec), [], table, match.tensor_map, is_mtp_layer=True)
    mtp.own_findings.add("problem", *problems)
    return mtp


def named_side_file(main: Source) -> Path:
    """Where the side file lies that has the model's very name."""
    return main.path.with_name(side_file_name(main.path.name))


def _own_side_files(main: Source) -> list[Source]:
    """The files beside a model that hold only its MTP layer.

    A folder may have GGUFs of many models, so a GGUF's has its very name. Safetensors share their folder's config,
    so any of them will do, whether or not the index lists it.
    """
    named = named_side_file(main)
    others = [] if main.format == "gguf" else sorted(named.parent.glob("[!.]*.safetensors"))
    own = {main.folder / name for name in main.files.names}
    paths = [path for path in dict.fromkeys([named, *others]) if path not in own and path.is_file()]
    sets = dict.fromkeys(local.at_file(path.name, path).sets[0] for path in paths)
    sources = (read_source(named.parent, files) for files in sets)
    return [each for each in sources if (is_side_file(each) if each.is_sound else "mtp" in each.path.name.lower())]


def own_mtp(model: Assembly) -> Assembly | None:
    """Finds the MTP layer in the model's sources, or else in its own side file. A sound one is preferred."""
    found = [each for source in model.sources if (each := mtp_in(source, model))]
    found = found or [each for source in _own_side_files(model.sources[0]) if (each := mtp_in(source, model))]
    return min(found, key=lambda each: not each.is_whole, default=None)


def mtp_to_keep(checkpoint: Checkpoint) -> Checkpoint | None:
    """The MTP layer that a conversion should write. The model runs without it, so a faulty one gets only a warning."""
    model, layers = checkpoint.assembly, len(checkpoint.parts.spec.layers)
    mtp = own_mtp(model)
    if mtp and mtp.findings.problems:
        log.warning("%s is left out: %s", mtp.name, mtp.findings.problems[0])
        return None
    source = (mtp or model).sources[0]
    kept = {each.tensor.name for each in stored_entries(mtp.tensor_map)} if mtp else set()
    if others := [name for name in mtp_names(source, layers) if source.tensors[name].name not in kept]:
        log.warning("%d tensors of multi-token prediction, such as %s, are left out.", len(others), min(others))
    return Checkpoint(mtp) if mtp else None
