"""From what a user calls a model to a GGUF file on this machine."""

import os
import re
import stat
from pathlib import Path
from urllib.parse import quote

from pyllama.errors import ConfigError, ModelError
from pyllama.modelfile.cache import cache_folder, converted, unwritable
from pyllama.modelfile.choose import gguf_models, listing
from pyllama.modelfile.convert import CONFIG
from pyllama.modelfile.files import replacing, unreadable

_REPOSITORY = re.compile(r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})(:(?P<quant>[\w.-]{1,64}))?", re.ASCII)


def resolve_model(
    model: str | os.PathLike[str] | None = None,
    *,
    hf_repo: str | None = None,
    hf_file: str | None = None,
    show_progress: bool = False,
) -> Path:
    """The GGUF file, or first shard, to open. What is not in the cache yet is downloaded or converted.

    `model` is a GGUF file, a folder with one GGUF model or a safetensors checkpoint, or, like `hf_repo`, a
    repository on the Hugging Face hub as "OWNER/NAME[:QUANT]". `hf_file` names one file of it and overrides QUANT.
    """
    if model and hf_repo:
        raise ConfigError(f"both the model {model} and the repository {hf_repo} were named; name only one")
    if isinstance(model, str) and _names_repository(model):
        hf_repo = model
    if hf_repo:
        repo, quant = _parse_repository(hf_repo)
        first = _cached_download(repo, quant, hf_file or None, checkpoint=False, show_progress=show_progress)
        return converted(first.parent, repo.split("/")[1], quant, show_progress) if first.name == CONFIG else first
    if hf_file:
        raise ConfigError(f"the file {hf_file} was named without its repository; add --hf-repo OWNER/NAME")
    if not model:
        raise ConfigError("no model was named; give a GGUF file with -m, or a repository with -hf OWNER/NAME")
    path = Path(os.path.expanduser(model))
    try:
        return _model_in(path, show_progress) if stat.S_ISDIR(path.stat().st_mode) else path
    except OSError as error:
        raise unreadable(path, error) from None


def resolve_checkpoint(model: str, *, show_progress: bool = False) -> tuple[Path, str, str | None]:
    """A safetensors checkpoint's folder, its name, and the QUANT if `model` is "OWNER/NAME:QUANT"."""
    if _names_repository(model):
        repo, quant = _parse_repository(model)
        config = _cached_download(repo, quant, None, checkpoint=True, show_progress=show_progress)
        return config.parent, repo.split("/")[1], quant
    folder = Path(os.path.expanduser(model))
    if not os.path.isdir(folder):
        raise ModelError(f"{folder} is not a folder; name the one that holds {CONFIG} and the safetensors files")
    return folder, _folder_name(folder), None


def _names_repository(text: str) -> bool:
    """Whether this is OWNER/NAME[:QUANT] rather than a path. A mistyped path should not be sent to the hub."""
    match = _REPOSITORY.fullmatch(text)
    return bool(match) and not text.lower().endswith(".gguf") and not os.path.lexists(text.split("/")[0])


def _parse_repository(text: str) -> tuple[str, str | None]:
    match = _REPOSITORY.fullmatch(text.strip())
    if match is None:
        raise ConfigError(f"{text!r} does not name a repository; write it as OWNER/NAME or OWNER/NAME:QUANT")
    return match["repo"], None if match["quant"] == "latest" else match["quant"]


def _model_in(folder: Path, show_progress: bool) -> Path:
    names = [path.name for path in folder.iterdir()]
    if CONFIG in names and any(name.endswith(".safetensors") for name in names):
        return converted(folder, _folder_name(folder), None, show_progress)
    models = gguf_models(names)
    if not models:
        raise ModelError(
            f"{folder} holds neither a GGUF model nor {CONFIG} with safetensors files; name a folder that does"
        )
    if len(models) > 1:
        raise ModelError(f"{folder} holds several models; name one of them: {listing(models)}")
    return folder / models[0]


def _folder_name(folder: Path) -> str:
    path = Path(os.path.abspath(folder))
    # In the hub's cache, a checkpoint is in models--OWNER--NAME/snapshots/COMMIT.
    return path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name


def _cached_download(repo: str, quant: str | None, file: str | None, *, checkpoint: bool, show_progress: bool) -> Path:
    """The first of the files that this request gave before, if they are all still there, or else gives now.

    A record of them is written last, so that a restart needs no network and never swaps a model for a newer upload.
    """
    records = cache_folder() / "resolved" / repo
    request = "checkpoint" if checkpoint else quote(file, safe="") if file else (quant or "default").upper()
    if paths := _recall(records / request):
        return paths[0]
    # A repository that gave its checkpoint by default has no GGUF file, so every other type comes from it too.
    if not file and (paths := _recall(records / "DEFAULT")) and paths[0].name == CONFIG:
        return paths[0]

    from pyllama.modelfile.hub import download

    paths = download(repo, quant, file, checkpoint=checkpoint, show_progress=show_progress)
    _remember(records / request, paths)
    return paths[0]


def _recall(record: Path) -> list[Path]:
    try:
        paths = [cache_folder() / os.fsdecode(line) for line in record.read_bytes().splitlines()]
    except OSError:
        return []
    return paths if all(os.path.isfile(path) for path in paths) else []


def _remember(record: Path, paths: list[Path]) -> None:
    root = cache_folder()  # paths inside it are relative, so that it can be moved
    lines = (path.relative_to(root) if path.is_relative_to(root) else path.absolute() for path in paths)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        with replacing(record) as scratch:
            scratch.write_bytes(b"\n".join(map(os.fsencode, lines)))
    except OSError as error:
        raise unwritable(error) from None
