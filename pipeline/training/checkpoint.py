"""The state of a training, and saving it so that a crash at any moment can be continued."""

import copy
import json
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from pipeline.errors import PipelineError
from pipeline.models.network import Network
from pipeline.runs.folder import BEST, LAST, METRICS, RESTORE, Run
from pipeline.system.devices import release_freed_memory
from pipeline.system.files import write_bytes
from pipeline.system.tensors import load_tensors, prefixed, save_tensors, under


class Position(msgspec.Struct):
    """Batches and dropout follow from the seed and this, so it is all the random state there is."""

    history: list[dict[str, Any]] = msgspec.field(default_factory=list)  # finished epochs
    step: int = 0  # within the next epoch
    loss: float = 0.0  # summed over those steps' questions
    seconds: float = 0.0

    @property
    def best_epoch(self) -> int:
        """The latest of the best; the last one, without validation."""
        ranked = ((epoch["val_accuracy"] or 0, epoch["epoch"]) for epoch in self.history)
        return max(ranked, default=(0, 0))[1]

    def finished(self, epochs: int, patience: int) -> bool:
        done = len(self.history)
        scores = [epoch["val_accuracy"] for epoch in self.history]
        if done >= epochs or not patience or not scores or scores[0] is None:
            return done >= epochs
        return done - (scores.index(max(scores)) + 1) >= patience


class State:
    """The network, its running average, the optimiser and the position."""

    def __init__(self, run: Run, network: Network, initialize: Callable[[Network], None]) -> None:
        """`initialize` is called unless there is a checkpoint to load."""
        self._path, recipe = run.path, run.manifest.recipe
        self.network, self.position = network, Position()
        if not (run.path / LAST).exists():
            initialize(network)
        #: The network that is validated and kept.
        self.average = copy.deepcopy(network) if recipe.average_steps else network
        inner = network.inner_parameters()
        outer = [p for p in network.parameters() if all(p is not other for other in inner)]
        shares = ((outer, 1), (inner, recipe.inner_rate))  # of the learning rate
        groups: list[dict[str, Any]] = [{"params": p, "share": share} for p, share in shares]
        self.optimizer: torch.optim.Optimizer
        if recipe.optimizer == "amsgrad":
            self.optimizer = torch.optim.Adam(groups, amsgrad=True, fused=True)
        else:
            self.optimizer = torch.optim.Adamax(groups, foreach=True)
        if (run.path / LAST).exists():
            self._load()
        elif (run.path / BEST).exists():
            raise PipelineError(
                f"{run.path / LAST} is missing, so the run cannot continue, and starting over "
                f"would replace its best weights. {RESTORE}"
            )

    def _load(self) -> None:
        tensors, note = load_tensors(self._path / LAST, RESTORE)
        self.position = msgspec.json.decode(note, type=Position)
        self.network.load_state_dict(under("network.", tensors))
        if self.average is not self.network:
            self.average.load_state_dict(under("average.", tensors))
        name_of = {parameter: name for name, parameter in self.network.named_parameters()}
        names = [name_of[p] for group in self.optimizer.param_groups for p in group["params"]]
        moments = {at: under(f"optimizer.{name}/", tensors) for at, name in enumerate(names)}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def is_finite(self) -> bool:
        return bool(torch.stack([p.sum() for p in self.network.parameters()]).isfinite().all())

    def save(self) -> None:
        release_freed_memory()  # so that the file's bytes do not come on top of the activations'
        tensors = prefixed("network.", self.network.state_dict())
        if self.average is not self.network:
            tensors |= prefixed("average.", self.average.state_dict())
        for name, parameter in self.network.named_parameters():
            tensors |= prefixed(f"optimizer.{name}/", self.optimizer.state[parameter])
        save_tensors(self._path / LAST, tensors, msgspec.json.encode(self.position).decode())
        self.publish()

    def publish(self) -> None:
        """Bring the best weights and the log up to the checkpoint. The log comes last, so one
        that is behind shows that a crash fell in between."""
        position, log = self.position, self._path / METRICS
        lines = "".join(json.dumps(epoch) + "\n" for epoch in position.history).encode()
        if not lines or (log.exists() and log.read_bytes() == lines):
            return
        if position.step == 0 and position.best_epoch == len(position.history):
            note = json.dumps({"epoch": position.best_epoch})
            save_tensors(self._path / BEST, self.average.state_dict(), note)
        write_bytes(log, lines)
