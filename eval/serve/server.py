"""uvicorn, set up to run the app."""

import logging
from types import FrameType

import uvicorn

from eval.serve.app import make_app
from eval.serve.guard import Hosts
from eval.serve.model_worker import ModelWorker

CONNECTIONS, STOP_SECONDS = 512, 5


class Server(uvicorn.Server):
    def __init__(self, worker: ModelWorker, hosts: Hosts) -> None:
        config = uvicorn.Config(
            make_app(worker, hosts),
            log_config=None,  # Python then prints warnings and errors
            access_log=False,
            ws="none",
            lifespan="off",
            server_header=False,
            limit_concurrency=CONNECTIONS,
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        super().__init__(config)
        self._worker = worker
        logging.getLogger("uvicorn.error").addFilter(_is_news)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The request in hand is finished, and those that wait are refused."""
        self._worker.is_stopping = True
        super().handle_exit(sig, frame)


def _is_news(record: logging.LogRecord) -> bool:
    """uvicorn calls it an error when it stops with an upload unfinished. That gets its refusal."""
    return "graceful shutdown" not in record.getMessage()
