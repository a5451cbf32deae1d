"""Fetching a published file from Hugging Face, once."""

import errno
import os
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.system.console import say


def fetch(repository: str, name: str, mend: str) -> Path:
    """Return the cached file, downloading it first if need be. `mend` is the offline advice."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import logging

    logging.set_verbosity_error()  # else each retry prints a line before our one message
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
            f"Cannot download {name} from '{repository}' on Hugging Face, and it is not in the "
            f"cache ({type(error).__name__}). Check the name and the network, or {mend}."
        ) from error
