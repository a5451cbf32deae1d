"""The one training loop: every model, with or without the backbone's last blocks."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.errors import PipelineError
from pipeline.models.network import Network
from pipeline.runs.examples import Examples, shuffled_plan
from pipeline.runs.folder import RESTORE, WORD_VECTORS, Run
from pipeline.runs.predictor import predict
from pipeline.runs.weights import build_network, load_vocabulary
from pipeline.scoring.accuracy import summarize
from pipeline.system.console import Progress, say
from pipeline.system.devices import release_freed_memory
from pipeline.system.prefetch import prefetched
from pipeline.system.tensors import load_tensors
from pipeline.training.checkpoint import Position, State
from pipeline.training.cuda_graph import GraphedStep
from pipeline.training.distributed import Ranks
from pipeline.training.event_log import log_epoch
from pipeline.training.start import Inputs
from pipeline.training.targets import Targets, TrainBatch

CALIBRATION_IMAGES = 512
# Reading the loss makes a GPU wait, so there it is read only now and then.
GPU_STEPS_PER_LOOK = 32
# Averaging reads every weight. Neighbouring steps are so alike that a few may be passed over.
STEPS_PER_AVERAGE = 4
STEPS_PER_RELEASE = 16


class Trainer:
    def __init__(self, run: Run, inputs: Inputs, ranks: Ranks) -> None:
        self.run, self.recipe, self.ranks = run, run.manifest.recipe, ranks
        self.vocabulary = vocabulary = load_vocabulary(run)
        store = inputs.store if run.manifest.model.image else None
        table, self.validation = inputs.questions.training, inputs.questions.validation
        self.examples = Examples(table, inputs.training_images, vocabulary, store)
        self.targets = Targets(table, vocabulary, self.recipe.loss)
        if self.validation is not None and inputs.validation_images is not None:
            self.held = Examples(self.validation.table, inputs.validation_images, vocabulary, store)
        torch.manual_seed(self.recipe.seed)
        self.state = State(run, build_network(run, vocabulary, ranks.device), self._initialize)
        self.replica = ranks.wrap(self.state.network)
        alone_on_gpu = ranks.device.type == "cuda" and ranks.count == 1
        self._learn = GraphedStep(self.backward, ranks.device) if alone_on_gpu else self.backward

    def _initialize(self, network: Network) -> None:
        vectors = load_tensors(self.run.path / WORD_VECTORS, RESTORE)[0]
        network.embedding.load_state_dict({"weight": vectors["vectors"]})
        if network.top.shared is not None:
            network.top.shared.fill(vectors["answers"])
        network.top.output.bias.detach().copy_(self.targets.prior())
        one_each = np.unique(self.examples.images.of_question, return_index=True)[1]
        sample = np.random.default_rng(self.recipe.seed).permutation(one_each)[:CALIBRATION_IMAGES]
        batches = map(self.examples.batch, np.array_split(sample, -(-len(sample) // 16)))
        network.calibrate(batch.to(self.ranks.device) for batch in batches)

    def train(self) -> Position:
        recipe, position = self.recipe, self.state.position
        assert recipe.epochs and recipe.patience is not None
        if self.ranks.leads:
            self.state.publish()
        if position.finished(recipe.epochs, recipe.patience):
            say(f"{self.run.path} is already finished. More --epochs would continue it.")
            return position
        self._announce()
        while not position.finished(recipe.epochs, recipe.patience):
            self._learn_epoch()
            self._close_epoch()
        return position

    def plan(self, epoch: int) -> list[NDArray]:
        """The global batches, as rows of the table: the same for any number of ranks."""
        recipe, rows = self.recipe, self.targets.learnable
        assert recipe.batch_size and recipe.group_size
        images = self.examples.images.of_question[rows]
        plan = shuffled_plan(images, recipe.batch_size, recipe.group_size, (recipe.seed, epoch))
        return [rows[batch] for batch in plan]

    def lesson(self, rows: NDArray) -> TrainBatch:
        """This rank's share of a global batch."""
        share = self.ranks.share(rows, self.examples.images.of_question)
        # A rank with no share holds a stand-in, so that it still joins the gradients' exchange.
        batch = self.examples.batch(share if len(share) else rows[:1])
        scale = self.ranks.count / len(rows)  # DDP takes the mean over ranks
        return TrainBatch(batch, self.targets.wanted(share, scale))

    def backward(self, lesson: TrainBatch) -> torch.Tensor:
        """Leave the gradient of the global batch's mean loss. Return that batch's summed loss."""
        self.state.network.train().zero_grad()
        loss = self.targets.loss(self.replica(lesson.batch).logits, lesson.wanted)
        (loss * lesson.wanted.scale).backward()
        return self.ranks.total(loss.detach().double())

    def _update(self, step: int) -> None:
        recipe, state = self.recipe, self.state
        assert recipe.learning_rate
        # Constant after the warm-up, so more epochs extend a run. Averaging stands in for decay.
        rate = recipe.learning_rate * min(1, step / (recipe.warmup_steps or 1))
        for group in state.optimizer.param_groups:
            group["lr"] = rate * group["share"]
        state.optimizer.step()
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
        loss = torch.tensor(position.loss, dtype=torch.float64, device=ranks.device)
        began = saved = time.monotonic()
        earlier, self.waited = position.seconds, 0.0
        per_look = GPU_STEPS_PER_LOOK if ranks.device.type == "cuda" else 1
        with (
            Progress(f"Epoch {epoch}", len(self.targets.learnable), "questions", seen) as progress,
            closing(prefetched(self.lesson, remaining, ranks.device)) as lessons,
            _deferred_signals() as caught,
        ):
            for rows in remaining:
                asked = time.monotonic()
                lesson = next(lessons)
                self.waited += time.monotonic() - asked
                step = (epoch - 1) * len(plan) + position.step + 1
                _seed_dropout(ranks.device, (self.recipe.seed, step, ranks.rank))
                loss += self._learn(lesson)
                self._update(step)
                if step % STEPS_PER_RELEASE == 0 and ranks.device.type == "cpu":
                    release_freed_memory()
                position.step, seen, now = position.step + 1, seen + len(rows), time.monotonic()
                position.seconds = earlier + now - began
                due = bool(caught) or now - saved >= self.recipe.checkpoint_seconds
                if due or position.step % per_look == 0 or position.step == len(plan):
                    position.loss = loss.item()
                    self._require(math.isfinite(position.loss))
                    note = f"loss {position.loss / seen:.3f}{self._last_accuracy()}"
                    progress.note = f"{note}, waiting for data {self.waited / (now - began):.0%}"
                progress.advance(len(rows))
                if due:
                    self._save()
                    saved = time.monotonic()
                    if caught:
                        raise KeyboardInterrupt(caught[0])
        if caught:
            self._save()
            raise KeyboardInterrupt(caught[0])

    def _close_epoch(self) -> None:
        position, began = self.state.position, time.monotonic()
        self._require(self.state.is_finite())
        questions, accuracy = len(self.targets.learnable), self._validate()
        record = {
            "epoch": len(position.history) + 1,
            "loss": position.loss / questions,
            "val_accuracy": accuracy,
            "seconds": position.seconds + time.monotonic() - began,
            "questions_per_second": questions / position.seconds,
            "waiting_for_data": self.waited / position.seconds,
        }
        position.history.append(record)
        position.step, position.loss, position.seconds = 0, 0.0, 0.0
        if self.ranks.leads:
            log_epoch(self.run.path, record)
        self._save()
        say(
            f"Epoch {record['epoch']}: loss {record['loss']:.3f}{self._last_accuracy()}, "
            f"{record['seconds']:.1f} s, {record['questions_per_second']:,.0f} questions/s, "
            f"waiting for data {record['waiting_for_data']:.0%}"
        )

    def _validate(self) -> float | None:
        if self.validation is None:
            return None
        ranks = self.ranks
        share = slice(ranks.rank, None, ranks.count)
        numbers = predict(self.state.average, self.held, ranks.device, share)
        numbers = ranks.total(torch.from_numpy(numbers + 1)).numpy() - 1  # others' places hold -1
        answers = [self.vocabulary.answers[number] for number in numbers]
        return summarize(self.validation, answers, self.recipe.rule)["overall"]

    def _save(self) -> None:
        if self.ranks.leads:
            self._require(self.state.is_finite())
            self.state.save()

    def _require(self, finite: bool) -> None:
        if not finite:
            raise PipelineError(
                f"The loss or the weights are not finite in epoch "
                f"{len(self.state.position.history) + 1}, so training stopped. The last good "
                f"checkpoint in {self.run.path}, if there is one, is kept. Start a new --run with "
                f"a --set learning_rate below {self.recipe.learning_rate:g}."
            )

    def _last_accuracy(self) -> str:
        history = self.state.position.history
        accuracy = history[-1]["val_accuracy"] if history else None
        return "" if accuracy is None else f", val accuracy {accuracy:.2f}"

    def _announce(self) -> None:
        recipe, model, position = self.recipe, self.run.manifest.model, self.state.position
        left_out = len(self.examples) - len(self.targets.learnable)
        weights = sum(parameter.numel() for parameter in self.state.network.parameters())
        stop = f"{recipe.epochs} epochs"
        if recipe.patience and self.validation is not None:
            stop = f"up to {stop}, stopping after {recipe.patience} without a better val accuracy"
        say(
            f"Training {model.model} ({weights / 1e6:.1f}M weights, {recipe.precision}, "
            f"{self.ranks.device}) on {len(self.targets.learnable):,} questions about "
            f"{len(self.examples.images.keys):,} images, with {len(self.vocabulary.answers):,} "
            f"answers ({left_out:,} questions have none of them and are left out).\n"
            f"Batches of {recipe.batch_size} with up to {recipe.group_size} questions an image; "
            f"{recipe.loss} loss; {recipe.optimizer} at {recipe.learning_rate:g} "
            f"({recipe.inner_rate:g} of that for inner layers) after {recipe.warmup_steps} warm-up "
            f"steps; dropout {model.dropout:g}, of words {model.word_dropout:g}; feature noise "
            f"{model.feature_noise:g}; weights averaged "
            f"over {recipe.average_steps} steps; {stop}."
        )
        if position.history or position.step:
            say(f"Continuing from epoch {len(position.history) + 1}, step {position.step}.")


def _seed_dropout(device: torch.device, entropy: tuple[int, ...]) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the step is saved first. A second one stops at once."""
    caught: list[int] = []

    def collect(number: int, _: object) -> None:
        if caught:
            raise KeyboardInterrupt(number)
        caught.append(number)

    main = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, collect) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
