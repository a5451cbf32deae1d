"""The state of a training, and saving it so that a crash at any moment can be continued."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import torch

from pipeline.errors import PipelineError
from pipeline.models.interface import Model
from pipeline.runs.folder import BEST, LAST, METRICS, Position, Run
from pipeline.runs.weights import load_state
from pipeline.system.console import say
from pipeline.system.files import write_bytes
from pipeline.system.tensors import Tensors, prefixed, save_tensors, under
from pipeline.training.distributed import Ranks
from pipeline.training.event_log import log_epochs
from pipeline.training.optimiser import Optimiser


class State:
    """The network, its running average, the best of those so far, the optimiser and the position.

    The checkpoint holds all of it. The best weights' file and the logs are copies made from it.
    """

    def __init__(
        self, run: Run, network: Model, prepare: Callable[[Model], None], ranks: Ranks
    ) -> None:
        """`prepare` is called unless there is a checkpoint to load."""
        self._run, self._recipe = run, run.manifest.recipe
        self.network, self.position, self._best = network, Position(), Tensors()
        saved = self._read()
        ranks.on_leader(lambda: None)  # so that no rank reads what the leader goes on to write
        if saved is None:
            prepare(network)
        #: The network that is validated and kept.
        self.average = copy.deepcopy(network) if self._recipe.average_steps else network
        self.optimiser = Optimiser(network, self._recipe)
        self._logged = 0  # epochs
        if saved:
            load_state(network, under("network.", saved), run)
            if self.average is not network:
                load_state(self.average, under("average.", saved), run)
            self.optimiser.load(under("optimizer.", saved))

    def _read(self) -> Tensors | None:
        """The checkpoint; nothing, for a finished run that has lost it; or None, to start over."""
        run, recipe, best = self._run, self._recipe, Tensors()
        with suppress(PipelineError):
            best = run.tensors(BEST)[0]
        with suppress(PipelineError, ValueError):
            saved, note = run.tensors(LAST)
            position = msgspec.json.decode(note, type=Position)
            kept = under("best.", saved)
            if not kept and self._is_best(position):
                kept = under("average." if recipe.average_steps else "network.", saved)
            if kept or best or not position.history:  # format 2 kept no copy of the best
                self.position, self._best = position, kept or best
                return saved
        if not best:
            if any(map(run.has, (BEST, LAST, METRICS))):
                say(f"The weights in {run.path} are missing or damaged, so training starts over.")
            return None
        self.position, self._best = Position(run.history()), best
        if not self.position.finished(run.manifest):
            raise PipelineError(
                f"{run.path / LAST} is missing or damaged, so the run cannot continue. Its best "
                f"weights still answer. To start over, delete {run.path / BEST} too."
            )
        return {}

    @staticmethod
    def _is_best(position: Position) -> bool:
        return position.step == 0 and position.best_epoch == len(position.history)

    def is_finite(self) -> bool:
        return bool(torch.stack([p.sum() for p in self.network.parameters()]).isfinite().all())

    def round_average(self) -> None:
        """Before it is validated, so that the score is that of the weights which are kept."""
        if self.average.rounded and self.average is not self.network:
            for tensor in self.average.state_dict().values():
                if tensor.ndim == 2:
                    tensor.copy_(tensor.bfloat16().half())  # ONNX then stores it as float16

    def close_epoch(self, record: dict[str, Any]) -> None:
        position = self.position
        position.history.append(record)
        position.step, position.loss, position.seconds = 0, 0.0, 0.0
        if self._is_best(position):
            self._best = {k: v.detach().clone() for k, v in self.average.state_dict().items()}

    def save(self) -> None:
        tensors = prefixed("network.", self.network.state_dict())
        if self.average is not self.network:
            tensors |= prefixed("average.", self.average.state_dict())
        if not self._is_best(self.position):
            tensors |= prefixed("best.", self._best)
        tensors |= prefixed("optimizer.", self.optimiser.state)
        save_tensors(self._run.path / LAST, tensors, msgspec.json.encode(self.position).decode())
        self.publish()

    def publish(self) -> None:
        """Bring the copies up to the checkpoint, which also mends them."""
        history, epoch, path = self.position.history, self.position.best_epoch, self._run.path
        if not history:
            return
        temperature = history[epoch - 1].get("temperature")
        note = json.dumps({"epoch": epoch, "temperature": temperature, "history": history})
        if self._published() != note:
            save_tensors(path / BEST, self._best, note)
        lines = "".join(json.dumps(record) + "\n" for record in history).encode()
        if not (self._run.has(METRICS) and (path / METRICS).read_bytes() == lines):
            log_epochs(path, history[self._logged :] or history)
            write_bytes(path / METRICS, lines)
        self._logged = len(history)

    def _published(self) -> str | None:
        with suppress(PipelineError):
            return self._run.tensors(BEST)[1]
        return None
