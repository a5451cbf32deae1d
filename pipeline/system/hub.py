"""Fetching a published file from Hugging Face, once."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.system.console import say

PICKLES = (".bin", ".pth", ".pt", ".ckpt")


def fetch(repository: str, name: str, mend: str) -> Path:
    """Return the cached file, downloading it first if need be. `mend` is the offline advice."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _discreetly():
        try:
            cached = try_to_load_from_cache(repository, name)
            if isinstance(cached, str):
                return Path(cached)
            say(f"Downloading {name} from {repository} on Hugging Face.")
            return Path(hf_hub_download(repository, name))
        except Exception as error:  # the client raises many unrelated kinds, its HTTP library's too
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES):
                raise
            raise PipelineError(
                f"Cannot download {name} from '{repository}' on Hugging Face"
                f"{_cause(error, repository, name)}, or {mend}."
            ) from error


def is_cached(repository: str) -> bool:
    """Whether a checkpoint's settings and weights are here. It never uses the network."""
    from huggingface_hub import try_to_load_from_cache

    def has(name: str) -> bool:
        with suppress(ValueError):  # not a repository's name
            return isinstance(try_to_load_from_cache(repository, name), str)
        return False

    return has("config.json") and (has("model.safetensors") or has("model.safetensors.index.json"))


@contextmanager
def _discreetly() -> Iterator[None]:
    """No telemetry, and no line for each retry before our one message."""
    from huggingface_hub import constants
    from huggingface_hub.utils import logging

    before = constants.HF_HUB_DISABLE_TELEMETRY, logging.get_verbosity()
    constants.HF_HUB_DISABLE_TELEMETRY = True
    logging.set_verbosity_error()
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before[0]
        logging.set_verbosity(before[1])


def _cause(error: Exception, repository: str, name: str) -> str:
    """What went wrong, and the first mend."""
    from huggingface_hub import constants, errors

    # Where the Hub refuses in other ways, the client blames the connection.
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    if isinstance(error, errors.GatedRepoError):
        return ": it is gated. Accept its terms on its page and set HF_TOKEN to your access token"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ": there is no such repository. Check the name, set HF_TOKEN if it is private"
    if status == 404:
        return _instead(repository, name)
    if status in (401, 403):
        return f": access is refused (HTTP {status}). Check HF_TOKEN and its permissions"
    if status is not None:
        return f": the server answers HTTP {status}. Try again later"
    if constants.HF_HUB_OFFLINE:
        return ": it is not in the cache, and HF_HUB_OFFLINE is set. Unset that"
    reason = type(error.__cause__ or error).__name__
    return f", and it is not in the cache ({reason}). Check the network"


def _instead(repository: str, name: str) -> str:
    from huggingface_hub import list_repo_files

    files: list[str] = []
    if name.endswith(".safetensors"):
        with suppress(Exception):  # the plainer message will do
            files = list_repo_files(repository)
    if f"{name}.index.json" in files:
        return ": its weights are split into several files. Merge them into one"
    others = [file for file in files if file.endswith(".safetensors")]
    if others:
        return f": its weights are in {others[0]}. Download that file yourself"
    if pickles := [file for file in files if file.endswith(PICKLES)]:
        return (
            f": it has only {pickles[0]}, a pickle, which can run code and is never loaded. "
            "If you trust it, convert it to safetensors"
        )
    return ": the repository has no such file. Check the name"
