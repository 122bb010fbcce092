"""Lists the models that are on this machine already: in the Hub's cache, Ollama, LM Studio and llama.cpp."""

import contextlib
import glob
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hybridload import system
from hybridload.errors import HybridLoadError
from hybridload.formats.text_files import read_json, read_text
from hybridload.sources import filesets, local, ollama, repository
from hybridload.sources.filesets import FileSet
from hybridload.utils import user_path


@dataclass(frozen=True)
class StoredModel:
    """A model that was found in another program's store."""

    store: str
    name: str  # what a user passes as the path
    path: Path | str  # the same, with no look at the Hub
    files: FileSet | None = None  # if its name tells them

    @property
    def format(self) -> str:
        return self.files.format if self.files else "gguf"


def _subfolders(folder: Path, pattern: str) -> list[Path]:
    """The subfolders that match a pattern; none if the folder is absent or closed."""
    return [user_path(folder / name) for name in sorted(glob.glob(f"{pattern}/", root_dir=folder))]  # noqa: PTH207


def _models_in(folder: Path) -> list[FileSet]:
    """The models in a folder: each GGUF but for side files, and all other weights together as one."""
    try:
        sets = local.in_folder(str(folder), folder).sets
    except HybridLoadError:
        return []
    ggufs = [each for each in filesets.without_side_files(sets) if each.format == "gguf"]
    others = [each for each in sets if each.format != "gguf"]
    return ggufs + sorted(others, key=lambda each: (each.format != "safetensors", not each.index))[:1]


def _by_path(store: str, folder: Path, files: FileSet) -> StoredModel:
    path = folder / files.present[0] if files.format == "gguf" else folder
    return StoredModel(store, str(path), path, files)


def _in_hub_cache() -> Iterator[StoredModel]:
    """The models in the Hub's cache. An id means the main branch, so any other commit goes by its folder."""
    for repo_id, snapshot, is_main in repository.snapshots_in_cache():
        models = _models_in(snapshot)
        quants = Counter(each.quant for each in models)
        for files in models:
            model = _by_path("Hub", snapshot, files)
            is_quant_its_own = files.quant and quants[files.quant] == 1
            if is_main and (is_quant_its_own or len(models) == 1):
                name = f"{repo_id}:{files.quant}" if files.quant else repo_id
                model = StoredModel("Hub", name, model.path, files)
            yield model


def _lm_studio_stores() -> Iterator[Path]:
    """LM Studio's folders. A file may point to its home, whose settings may in turn name the folder of the models."""
    homes = [user_path("~/.lmstudio"), user_path("~/.cache/lm-studio")]
    with contextlib.suppress(HybridLoadError):
        homes.insert(0, user_path(read_text(user_path("~/.lmstudio-home-pointer")).strip()))
    for home in homes:
        yield home / "models"
        with contextlib.suppress(HybridLoadError):
            if isinstance(chosen := read_json(home / "settings.json").get("downloadsFolder"), str) and chosen:
                yield user_path(chosen)


def _llama_cpp_store() -> Path:
    """llama.cpp's folder.

    Since early 2026 it downloads into the Hub's cache, or into LLAMA_CACHE in the same layout.
    """
    return user_path(os.environ.get("LLAMA_CACHE") or system.cache_folder("llama.cpp"))


def stored_models() -> list[StoredModel]:
    """Lists the models of all stores: each once, even if two stores are one folder."""
    llama_cpp = _llama_cpp_store()
    folders = [
        *(("LM Studio", folder) for store in _lm_studio_stores() for folder in _subfolders(store, "*/*")),
        *(("llama.cpp", folder) for folder in (llama_cpp, *_subfolders(llama_cpp, "models--*/snapshots/*"))),
    ]
    models = [
        *_in_hub_cache(),
        *(StoredModel("Ollama", name, name) for name in ollama.manifests()),
        *(_by_path(store, folder, files) for store, folder in folders for files in _models_in(folder)),
    ]
    distinct: dict[Path | str, StoredModel] = {}
    for model in models:
        distinct.setdefault(model.path, model)
    return list(distinct.values())
