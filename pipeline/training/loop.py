"""The one training loop: every model, with or without the backbone's last blocks."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.data.batching import shuffled_plan
from pipeline.data.examples import Examples, cache_folders
from pipeline.data.frozen import Frozen
from pipeline.data.splits import Located, Splits
from pipeline.errors import PipelineError
from pipeline.models.classifier import scaled_answers
from pipeline.models.interface import Batch, Model, Start, apply
from pipeline.runs.folder import WORD_VECTORS, Position, Run
from pipeline.runs.weights import fresh_model
from pipeline.settings import MODELS
from pipeline.system.console import Progress, doing, say
from pipeline.system.devices import release_freed_memory
from pipeline.system.prefetch import prefetched, using_threads
from pipeline.system.signals import deferred_signals
from pipeline.training.checkpoint import State
from pipeline.training.cuda_graph import GraphedStep
from pipeline.training.defaults import threads_for
from pipeline.training.distributed import Ranks
from pipeline.training.messages import announce, last_accuracy
from pipeline.training.targets import Targets, TrainBatch
from pipeline.training.validation import UNVALIDATED, Validation

CALIBRATION_IMAGES = 512
MEMBER_VALIDATION = 20_000  # questions are enough for a member of `fit` to choose its epoch by
# Reading the loss makes a GPU wait, so there it is read only now and then.
GPU_STEPS_PER_LOOK = 32
# Averaging reads every weight. Neighbouring steps are so alike that a few may be passed over.
STEPS_PER_AVERAGE = 4
STEPS_PER_RELEASE = 128
# Saving can take longer than an epoch of small data, so short epochs are saved several together.
EPOCH_SAVE_SECONDS = 10


class Trainer:
    @doing("Preparing the questions")
    def __init__(self, run: Run, splits: Splits, ranks: Ranks) -> None:
        self.run, self.recipe, self.ranks = run, run.manifest.recipe, ranks
        frozen, folders = Frozen(run, ranks.device), cache_folders(splits.store, run.path)

        def examples(part: Located) -> Examples:
            make = partial(Examples, part.table, part.images, splits.store, frozen, folders)
            if ranks.count > 1:
                ranks.on_leader(lambda: len(make()))  # the others then find it cached
            return make()

        self.examples, held = examples(splits.training), splits.validation
        if held and splits.division.parts and len(held.split) > MEMBER_VALIDATION:
            held = held.take(np.arange(MEMBER_VALIDATION))  # they are sorted by a picture's hash
        self.targets = Targets(splits.training.table, frozen.vocabulary, self.recipe.loss)
        self.validation = held and Validation(held.split, examples(held), ranks)
        torch.manual_seed(self.recipe.seed)
        network = fresh_model(run, ranks.device)
        if ranks.device.type == "cpu":  # a GPU decodes them in no time
            self.examples.remember(network.condense)
        self.state = State(run, network, self._prepare, ranks)
        replica = ranks.wrap(network, all_used=run.manifest.model.model in MODELS)
        # No bound method: with that cycle, a finished trainer would stay in memory.
        self.backward = partial(_backward, network, replica, self.targets, ranks)
        graphed = ranks.device.type == "cuda" and ranks.count == 1 and network.graphable
        self._learn = GraphedStep(self.backward, ranks.device) if graphed else self.backward
        self._saved, self._began, self._caught = -math.inf, 0.0, list[int]()

    @torch.no_grad()
    def _prepare(self, network: Model) -> None:
        vectors = self.run.tensors(WORD_VECTORS)[0]
        answers = scaled_answers(vectors["answers"], vectors["answers"])
        network.prepare(Start(vectors["vectors"], answers, self.targets.prior(), self._sample))

    def _sample(self, per_image: int) -> Iterator[Batch]:
        images, random = self.examples.image_of, np.random.default_rng(self.recipe.seed)
        order, counts = np.argsort(images, kind="stable"), np.bincount(images)
        starts, chosen = np.cumsum(counts) - counts, random.permutation(len(counts))
        chosen = chosen[:CALIBRATION_IMAGES]
        for some in np.array_split(chosen, -(-len(chosen) // 16)):
            # Evenly through each image's questions, because like ones may be neighbours.
            spread = (np.unique(np.arange(per_image) * counts[i] // per_image) for i in some)
            rows = [order[starts[i] + at] for i, at in zip(some, spread, strict=True)]
            yield self.examples.batch(np.concatenate(rows)).to(self.ranks.device)

    def train(self) -> Position:
        recipe, position = self.recipe, self.state.position
        if self.ranks.leads:
            self.state.publish()
        if position.finished(self.run.manifest):
            say(f"{self.run.path} is already finished. More --epochs would continue it.")
            return position
        announce(self.state.network, recipe, self.examples, self.targets, self.ranks.device)
        if position.history or position.step:
            say(f"Continuing from epoch {len(position.history) + 1}, step {position.step}.")
        self._began = time.monotonic()
        threads = threads_for(self.run.manifest.model, recipe, self.ranks.device)
        with deferred_signals() as self._caught, using_threads(threads):
            while not position.finished(self.run.manifest):
                self._learn_epoch()
                self._close_epoch()
        return position

    def plan(self, epoch: int) -> list[NDArray]:
        """The global batches, as rows of the table: the same for any number of ranks."""
        recipe, rows = self.recipe, self.targets.learnable
        images = self.examples.images.of_question[rows]
        plan = shuffled_plan(images, recipe.batch_size, recipe.group_size, (recipe.seed, epoch))
        return [rows[batch] for batch in plan]

    def train_batch(self, rows: NDArray) -> TrainBatch:
        """This rank's share of a global batch."""
        share = self.ranks.share(rows, self.examples.images.of_question)
        # A rank with no share holds a stand-in, so that it still joins the gradients' exchange.
        batch = self.examples.batch(share if len(share) else rows[:1])
        scale = self.ranks.count / len(rows)  # DDP takes the mean over ranks
        return TrainBatch(batch, self.targets.wanted(share, scale))

    def _update(self, step: int) -> None:
        recipe, state = self.recipe, self.state
        # Constant after the warm-up, so more epochs extend a run. Averaging stands in for decay.
        state.optimiser.step(recipe.learning_rate * min(1, step / (recipe.warmup_steps or 1)))
        if recipe.average_steps:
            span = min(recipe.average_steps, step / 4)  # short at first, to forget the start
            every = STEPS_PER_AVERAGE if span >= 2 * STEPS_PER_AVERAGE else 1
            if step % every == 0:
                with torch.no_grad():
                    average, latest = state.average.parameters(), state.network.parameters()
                    torch._foreach_lerp_([*average], [*latest], min(1, every / span))

    def _learn_epoch(self) -> None:
        position, ranks = self.state.position, self.ranks
        epoch = len(position.history) + 1
        plan = self.plan(epoch)
        seen, remaining = sum(map(len, plan[: position.step])), plan[position.step :]
        loss = torch.tensor(position.loss, dtype=_exact(ranks.device), device=ranks.device)
        began = time.monotonic()
        earlier, self.waited = position.seconds, 0.0
        per_look = GPU_STEPS_PER_LOOK if ranks.device.type == "cuda" else 1
        with (
            Progress(f"Epoch {epoch}", len(self.targets.learnable), "questions", seen) as progress,
            closing(prefetched(self.train_batch, remaining, ranks.device)) as batches,
        ):
            for rows in remaining:
                asked = time.monotonic()
                given = next(batches)
                self.waited += time.monotonic() - asked
                step = (epoch - 1) * len(plan) + position.step + 1
                _seed_dropout(ranks.device, (self.recipe.seed, step, ranks.rank))
                loss += self._learn(given)
                self._update(step)
                if step % STEPS_PER_RELEASE == 0 and ranks.device.type == "cpu":
                    release_freed_memory()
                position.step, seen, now = position.step + 1, seen + len(rows), time.monotonic()
                position.seconds = earlier + now - began
                unsaved = now - max(self._saved, self._began)
                due = bool(self._caught) or unsaved >= self.recipe.checkpoint_seconds
                if due or position.step % per_look == 0 or position.step == len(plan):
                    position.loss = loss.item()
                    self._require(math.isfinite(position.loss))
                    progress.note = f"loss {position.loss / seen:.3f}"
                progress.advance(len(rows))
                if due:
                    self._save()

    def _close_epoch(self) -> None:
        recipe, position, began = self.recipe, self.state.position, time.monotonic()
        self._require(self.state.is_finite())
        self.state.round_average()
        questions, scores = len(self.targets.learnable), self._validate()
        record = {"epoch": len(position.history) + 1, "loss": position.loss / questions} | scores
        record |= {
            "seconds": position.seconds + time.monotonic() - began,
            "questions_per_second": questions / position.seconds,
            "waiting_for_data": self.waited / position.seconds,
        }
        self.state.close_epoch(record)
        say(
            f"Epoch {record['epoch']}: loss {record['loss']:.3f}{last_accuracy(record)}, "
            f"{record['seconds']:.1f} s, {record['questions_per_second']:,.0f} questions/s"
        )
        due = time.monotonic() - self._saved >= min(EPOCH_SAVE_SECONDS, recipe.checkpoint_seconds)
        if due or self._caught or position.finished(self.run.manifest):
            self._save()

    def _validate(self) -> dict[str, Any]:
        return self.validation.score(self.state.average) if self.validation else UNVALIDATED

    def _save(self) -> None:
        if self.ranks.leads:
            self._require(self.state.is_finite())
            self.state.save()
        self._saved = time.monotonic()
        if self._caught:
            raise KeyboardInterrupt(self._caught[0])

    def _require(self, finite: bool) -> None:
        if not finite:
            raise PipelineError(
                f"The loss or the weights are not finite in epoch "
                f"{len(self.state.position.history) + 1}, so training stopped. The last good "
                f"checkpoint in {self.run.path}, if there is one, is kept. Start a new --run with "
                f"a --set learning_rate below {self.recipe.learning_rate:g}."
            )


def _backward(
    network: Model, replica: torch.nn.Module, targets: Targets, ranks: Ranks, given: TrainBatch
) -> torch.Tensor:
    """Leave the gradient of the global batch's mean loss. Return that batch's summed loss."""
    network.train().zero_grad()
    loss = targets.loss(apply(replica, network.shape, given.batch).logits, given.wanted)
    (loss * given.wanted.scale).backward()
    return ranks.total(loss.detach().to(_exact(loss.device)))


def _exact(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _seed_dropout(device: torch.device, entropy: tuple[int, ...]) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
