"""Chooses among the candidates at one location, by what their headers say. It never blends two whole models."""

from collections.abc import Callable, Sequence

from hybridload.architecture.tensors import EMBEDDING_NAMES, HEAD
from hybridload.checkpoint import validation
from hybridload.checkpoint.assembly import Addition, Assembly, everything_held
from hybridload.checkpoint.parts import match_source
from hybridload.checkpoint.source import Source, adapter_left_out, read_source
from hybridload.errors import SourceNotFoundError, UnsupportedError, listed
from hybridload.sources import filesets
from hybridload.sources.filesets import FileSet
from hybridload.sources.local import Location

Assemble = Callable[[Source, Sequence[Addition]], Assembly]

_HEAD_ARCHITECTURES = ("eagle3", "dflash", "dspark", "gemma4-assistant")
_IN_EVERY_MODEL = (*EMBEDDING_NAMES, HEAD, "lm_head.weight")  # one of these, at least


def _wanted_sets(location: Location) -> list[FileSet]:
    sets = location.sets
    if not sets:
        remedy = (
            "It has a config, so its weights were probably not downloaded."
            if (location.folder / "config.json").exists()
            else "Check the path."
        )
        raise SourceNotFoundError(
            f"{location.name} holds no GGUF, safetensors or PyTorch weights. {remedy}", path=location.folder
        )
    if location.selector:
        wanted, reason = filesets.selected(location.name, sets, location.selector), "it was not selected"
    else:
        wanted, reason = filesets.without_side_files(sets), "safetensors are preferred"
        if any(each.format == "safetensors" for each in sets):
            wanted = [each for each in wanted if each.format != "pytorch"]
    kept, kinds = set(wanted), filesets.side_files(sets)
    for each in sets:
        if each not in kept:
            location.ignored[each.label] = f"it is {kinds[each]}" if each in kinds else reason
    return wanted


def _models(location: Location, *, own_config: bool) -> list[Source]:
    """Reads the candidates, and leaves out what is no model, and second names for the same file."""
    models: dict[object, Source] = {}
    kinds, merge_advice = [], None
    for files in _wanted_sets(location):
        filesets.check_count(location.folder, files)
        source = read_source(location.folder, files, own_config=own_config)
        identity = tuple(header.file.identity for header in source.headers) if source.is_sound else files.label
        if kind := source.other_kind:
            problem = f"{source.path} is {kind}, not a model."
            kinds.append(f"{problem} Pass it as `lora` (--lora)." if source.is_adapter else problem)
            if source.is_adapter:
                merge_advice = f"{problem} Merge it into its base with `hybridload convert`, and give the result here."
            location.ignored[files.label] = f"it is {kind}"
            if source.is_adapter and source.format == "gguf":  # a model's own source notices PEFT's files
                location.findings.append(adapter_left_out(source.path))
        elif models.setdefault(identity, source) is not source:
            location.ignored[files.label] = f"it is the same file as {models[identity].files.label}"
    if not models:
        message = f"{' '.join(kinds)} Give the path of the model's own weights."
        raise UnsupportedError(message, path=location.name, as_second_model=merge_advice)
    return _without_heads(location, list(models.values()))


def _without_heads(location: Location, sources: list[Source]) -> list[Source]:
    """Leaves out the draft heads that lie beside a model, whatever their files are called."""
    models = [source for source in sources if source.metadata.get("general.architecture") not in _HEAD_ARCHITECTURES]
    if not models:
        return sources
    location.ignored |= {source.files.label: "it is a draft head" for source in set(sources) - set(models)}
    return models


def _combination_note(sources: Sequence[Source]) -> str:
    return f"No file is a whole model, so these are combined: {listed(each.files.label for each in sources)}."


def _as_one_set(location: Location, sources: Sequence[Source], assemble: Assemble) -> Source | None:
    """Takes shards that have neither an index nor numbers for one source. Trying each as a model would be quadratic."""
    first = sources[0]
    alike = all((each.format, each.path.parent) == (first.format, first.path.parent) for each in sources)
    if len(sources) < 2 or not alike or first.format == "gguf" or not all(each.is_sound for each in sources):
        return None
    names = [name for source in sources for name in source.tensors]
    if len(set(names)) < len(names):
        return None
    likeliest = [assemble(each, []) for each in sources if any(name in each.tensors for name in _IN_EVERY_MODEL)]
    if not likeliest or any(each.is_whole or not each.identity.spec for each in likeliest):
        return None
    files = tuple(name for source in sources for name in source.files.names)
    together = FileSet(first.files.format, files, sum(source.files.size for source in sources))
    filesets.check_count(location.folder, together)
    source = read_source(location.folder, together, own_config=first.config is not None)
    source.findings.add("note", _combination_note(sources))
    return source


def _combined(sources: Sequence[Source], assemble: Assemble) -> Assembly | None:
    """One whole model from partial ones, provided that no weight is in two of them."""
    main, *others = sorted(sources, key=lambda source: source.config is None)
    assembly = assemble(main, [Addition(each, f"The folder's {each.files.label}", everything_held) for each in others])
    if not assembly.is_whole or not assembly.identity.spec:
        return None
    matches = [match_source(each, assembly.table, len(assembly.identity.spec.layers)) for each in sources]
    held = [set(everything_held(assembly.table, match.tensor_map)) for match in matches]
    overlap = sum(map(len, held)) > len(set().union(*held))
    if overlap or any(match.surplus for match in matches):
        return None
    assembly.own_findings.add("note", _combination_note(sources))
    return assembly


def _is_a_model(assembly: Assembly) -> bool:
    """Whether it is a whole model. A GGUF of an unknown family cannot be checked, but counts as one."""
    is_unknown_gguf = assembly.sources[0].format == "gguf" and assembly.identity.unknown is not None
    return assembly.is_whole or (is_unknown_gguf and not assembly.findings.problems)


def _are_one_model(assemblies: Sequence[Assembly]) -> bool:
    first, *others = (each.identity for each in assemblies)
    return not any(validation.disagreement(first, other) or validation.disagreement(other, first) for other in others)


def _prefer(location: Location, candidates: list[Assembly], among: list[FileSet], *, precise: bool) -> Assembly:
    """Chooses among whole models. With `precise`, copies of one model are told apart by their size."""
    if len(candidates) == 1:
        return candidates[0]
    copies = _are_one_model(candidates)
    by_format = {each.sources[0].format == "gguf": each for each in candidates}
    if copies and precise:
        best = max(candidates, key=lambda each: (round(each.bits_per_weight), each.sources[0].format != "gguf"))
        reason = "a more precise copy is here"
        best.own_findings.add(
            "note", f"{location.name} holds several copies; using the most precise, {best.sources[0].files.label}."
        )
    elif (
        len(candidates) == len(by_format) == 2
        and by_format[False].sources[0].files.is_top_level > by_format[True].sources[0].files.is_top_level
    ):
        best, reason = by_format[False], "it is in a subfolder"
    elif copies and len(candidates) == len(by_format) == 2:
        best, reason = by_format[True], "the GGUF is preferred"
        other = by_format[False].sources[0].format
        best.own_findings.add(
            "note", f"{location.name} holds the model in two formats; using the GGUF. For the other, select {other!r}."
        )
    else:
        raise filesets.ambiguous(location.name, [each.sources[0].files for each in candidates], among)
    location.ignored |= {each.sources[0].files.label: reason for each in candidates if each is not best}
    return best


def choose(location: Location, assemble: Assemble, *, own_config: bool = True, precise: bool = False) -> Assembly:
    """Assembles the one model that a location holds, or raises if there are several to choose from.

    With `precise`, it takes the most precise of several copies. Without `own_config`, no config.json is read.
    """
    sources = _models(location, own_config=own_config)
    if shards := _as_one_set(location, sources, assemble):
        sources = [shards]
    among = filesets.without_side_files(location.sets) if location.selector else [source.files for source in sources]
    assemblies = [assemble(source, []) for source in sources]
    whole = list(filter(_is_a_model, assemblies))
    if len(assemblies) == 1:
        chosen = assemblies[0]
    elif whole:
        chosen = _prefer(location, whole, among, precise=precise)
        for each in assemblies:
            if not _is_a_model(each):
                source = each.sources[0]
                location.ignored[source.files.label] = (
                    "it is not a whole model" if source.is_sound else "it is damaged or incomplete"
                )
                if not source.is_sound:
                    chosen.own_findings.add("warning", f"{source.files.label} is ignored: {each.findings.refusals[0]}")
    elif all(source.is_sound for source in sources) and (together := _combined(sources, assemble)):
        chosen = together
    elif not any(each.findings.problems for each in assemblies):
        raise filesets.ambiguous(location.name, [source.files for source in sources], among)
    else:
        chosen = assemblies[0]
        chosen.own_findings.add("problem", *(text for each in assemblies[1:] for text in each.findings.refusals))
    chosen.ignored |= {str(location.folder / name): reason for name, reason in location.ignored.items()}
    chosen.own_findings += location.findings
    return chosen
