"""Downloads from the Hugging Face hub. The client is slow to import, so only a cache miss imports this module."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from pyllama.errors import ModelError, PyllamaError
from pyllama.modelfile.cache import cache_folder, unwritable
from pyllama.modelfile.choose import choose_model, gguf_models, listing, with_quant
from pyllama.modelfile.convert import CONFIG, OUTPUT_TYPES, SMALL_FILES, output_type, read_architecture, weight_files
from pyllama.modelfile.files import require_space
from pyllama.modelfile.shards import open_model, shard_names

log = logging.getLogger(__name__)

LISTING_TIMEOUT = 30  # seconds
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


def download(repo: str, quant: str | None, file: str | None, *, checkpoint: bool, show_progress: bool) -> list[Path]:
    """Fetch a GGUF model's files in order, or a checkpoint's with config.json first. `checkpoint` insists on that."""
    with _client(repo, show_progress):
        remote = _Repository(repo, show_progress)
        models = [] if checkpoint else gguf_models(remote.sizes)
        if file is not None:
            if file not in remote.sizes or not file.lower().endswith(".gguf"):
                raise ModelError(f"{repo} has no GGUF file {file!r}; it has {listing(models) or 'none'}")
            return remote.fetch_gguf(file)
        has_checkpoint = CONFIG in remote.sizes and any(name.endswith(".safetensors") for name in remote.sizes)
        only_by_converting = quant is not None and quant.upper() in OUTPUT_TYPES and not with_quant(models, quant)
        if has_checkpoint and (not models or only_by_converting):
            output_type(quant)  # refuse a wrong type before the download, not after it
            return remote.fetch_checkpoint()
        if not models:
            wanted = "no" if checkpoint else "neither a GGUF model nor a"
            raise ModelError(f"{repo} has {wanted} safetensors checkpoint; choose a repository that has one")
        return remote.fetch_gguf(choose_model(repo, models, quant))


class _Repository:
    """One commit of a repository, so that files fetched hours apart belong together."""

    def __init__(self, name: str, show_progress: bool) -> None:
        info = HfApi().model_info(name, files_metadata=True, timeout=LISTING_TIMEOUT)
        self.name = name
        self.commit = info.sha
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        self.bar = None if show_progress else _NoBar
        self.cache = cache_folder() / "hub"

    def fetch_gguf(self, file: str) -> list[Path]:
        names = shard_names(file)
        for name in names:
            if name not in self.sizes:
                raise ModelError(f"{self.name} lacks the shard {name}; choose another of its models")
        paths = self.fetch(names)
        open_model(paths[0])  # a broken upload must not be remembered, or its correction would never be fetched
        return paths

    def fetch_checkpoint(self) -> list[Path]:
        folder = self.fetch([CONFIG])[0].parent
        read_architecture(folder)  # refuse before fetching the weights
        small = [name for name in SMALL_FILES if name in self.sizes]
        weights = weight_files(self.fetch(small)[0].parent, self.sizes)
        return self.fetch(small + weights)

    def fetch(self, names: list[str]) -> list[Path]:
        """The files, all from one cache so that they lie side by side: that of other tools, if it has them all."""
        if not self.missing(names, Path(constants.HF_HUB_CACHE)):
            cache = Path(constants.HF_HUB_CACHE)
        else:
            cache = self.cache
            cache.mkdir(parents=True, exist_ok=True)
            missing = self.missing(names, cache)
            require_space(cache, sum(self.sizes[name] for name in missing), self.name)
            log.debug("downloading %s of %s into %s", missing, self.name, cache)
        return [
            Path(hf_hub_download(self.name, name, revision=self.commit, cache_dir=cache, tqdm_class=self.bar))
            for name in names
        ]

    def missing(self, names: list[str], cache: Path) -> list[str]:
        return [n for n in names if not isinstance(try_to_load_from_cache(self.name, n, cache, self.commit), str)]


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _client(repo: str, show_progress: bool) -> Iterator[None]:
    """Turn the client's failures into sentences, and keep its logger, which has its own handler, from printing."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if not show_progress:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    except PyllamaError:
        raise
    except Exception as error:  # it lets the exceptions of its HTTP library through, and that varies by version
        raise _explain(repo, error) from error
    finally:
        logger.setLevel(level)


def _explain(repo: str, error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated; accept its terms on its Hugging Face page and set HF_TOKEN")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(f"there is no repository {repo} on the hub; check the name, or set HF_TOKEN if it is private")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ModelError(f"{repo} is not in the cache, and --offline or HF_HUB_OFFLINE forbids a download; allow one")
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        return unwritable(error)
    cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
    return ModelError(f"{repo} is not in the cache and cannot be downloaded ({cause}); check the connection and retry")
