"""Files on Hugging Face, through its client's cache."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.system.console import say

LONGEST_WAIT = 86_400  # seconds. The client's connection fails on a timeout past 24 days


class Repository:
    """One revision of `owner/model[@revision]`: the Hub's, or the cache's if the Hub fails."""

    def __init__(self, name: str, mend: str) -> None:
        """`mend` is the advice for when a file cannot be had."""
        self._id, _, revision = name.partition("@")
        self._revision, self._mend = revision or "main", mend
        self.commit: str | None = None  # known once a file has been found
        self._failure: Exception | None = None
        self._absent: set[str] = set()

    def cached(self, name: str) -> Path | None:
        """It never uses the network."""
        return Path(found) if isinstance(found := self._look_up(name), str) else None

    def bytes_to_fetch(self, name: str) -> int | None:
        """None if there is no such file. A lost connection must not change the model, so only the
        Hub's own word, now or earlier, counts as absence.
        """
        with self._refusing(name):
            unsure = self.commit is None or self._look_up(name) is None
            size = (
                self._ask(name)
                if unsure and not self._failure and name not in self._absent
                else None
            )
            if path := self.cached(name):
                self.commit = path.parents[name.count("/")].name
                return 0
            if self._failure and not self._is_absent(name):
                raise self._failure
            return size

    def file(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._refusing(name):
            if path := self.cached(name):
                return path
            if not name.endswith(".json"):
                say(f"Downloading {name} from {self._id} on Hugging Face.")
            # By its name and not its commit, or the cache would not know that name offline.
            path = Path(hf_hub_download(self._id, name, revision=self._revision))
        if self.commit not in (None, path.parents[name.count("/")].name):
            raise PipelineError(f"'{self._id}' changed during its download. Repeat the command.")
        return path

    def _look_up(self, name: str) -> Any:
        """A path, None, or a mark for a file that the Hub has said it lacks."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self._id, name, revision=self.commit or self._revision)

    def _is_absent(self, name: str) -> bool:
        """`hf download` leaves no marks, but a list of the revision's files."""
        from huggingface_hub import errors, get_cached_repo_tree

        if name in self._absent or self._look_up(name) is not None:
            return True
        with suppress(errors.CachedRepoTreeNotFoundError):
            listed = get_cached_repo_tree(self._id, revision=self.commit or self._revision)
            return all(file.path != name for file in listed)
        return False

    def _ask(self, name: str) -> int | None:
        from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

        size, url = None, hf_hub_url(self._id, name, revision=self.commit or self._revision)
        try:
            found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self.commit, size = self.commit or found.commit_hash, found.size or 0
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            self._failure = error
        except Exception as error:
            if _status(error) == 404:
                self._absent.add(name)
            else:
                self._failure = error
        # The client marks an absence only when it tries a download, and never behind a mirror.
        folder = Path(constants.HF_HUB_CACHE, f"models--{self._id.replace('/', '--')}", ".no_exist")
        for mark in (folder / self.commit / file for file in self._absent if self.commit):
            with suppress(OSError):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return size

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            with discreetly():
                yield
        except Exception as error:  # the client raises many unrelated kinds, its HTTP library's too
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES):
                raise
            raise PipelineError(
                f"Cannot download {name} from '{self._id}' on Hugging Face{_cause(error)}, or "
                f"{self._mend}."
            ) from error


def cached_revision(repository: str, name: str) -> str | None:
    """The commit of a file that has been fetched. None for what is no repository's name."""
    with suppress(ValueError):
        if not Path(repository).exists() and (path := Repository(repository, "").cached(name)):
            return path.parent.name
    return None


def fetch(repository: str, name: str, mend: str) -> Path:
    """A file that never changes: the cached one, downloaded first if need be."""
    return Repository(repository, mend).file(name)


@contextmanager
def discreetly() -> Iterator[None]:
    """No telemetry, and no line for each retry before our one message."""
    from huggingface_hub import constants
    from huggingface_hub.utils import logging

    for timeout in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, timeout, min(getattr(constants, timeout), LONGEST_WAIT))
    before = constants.HF_HUB_DISABLE_TELEMETRY, logging.get_verbosity()
    constants.HF_HUB_DISABLE_TELEMETRY = True
    logging.set_verbosity_error()
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before[0]
        logging.set_verbosity(before[1])


def _status(error: Exception) -> int | None:
    # Where the Hub refuses in other ways, the client blames the connection.
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _cause(error: Exception) -> str:
    """What went wrong, and the first mend."""
    from huggingface_hub import constants, errors

    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return ": it is gated. Accept its terms on its page and set HF_TOKEN to your access token"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ": there is no such repository. Check the name, set HF_TOKEN if it is private"
    if isinstance(error, errors.RevisionNotFoundError):
        return ": it has no such revision. Check what follows the @"
    if status == 404:
        return ": the repository has no such file. Check the name"
    if status in (401, 403):
        return f": access is refused (HTTP {status}). Check HF_TOKEN and its permissions"
    if status is not None:
        return f": the server answers HTTP {status}. Try again later"
    if constants.HF_HUB_OFFLINE:
        return ": it is not in the cache, and HF_HUB_OFFLINE is set. Unset that"
    reason = type(error.__cause__ or error).__name__
    return f", and it is not in the cache ({reason}). Check the network"
