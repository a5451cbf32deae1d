"""A step's forward and backward passes as one CUDA graph.

A step is hundreds of small kernels, and launching them takes longer than running them. A graph
launches them at once, but needs fixed shapes. So each batch is copied into a frame that is a
little larger, whose spare places make up filler questions that count for nothing in the loss.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.models.grouping import Grouping, Words
from pipeline.models.interface import Batch
from pipeline.store.coding import Coded
from pipeline.training.targets import BatchTargets, TrainBatch

HEADROOM = 1.1  # over a batch that did not fit, so that few later ones need a new graph


class Capacity(NamedTuple):
    """How much of each thing a batch has, or a frame can hold."""

    questions: int
    words: int
    pairs: int
    images: int
    answers: int
    longest_question: int
    largest_group: int
    locations: int
    masked: int

    @classmethod
    def of(cls, given: TrainBatch) -> Capacity:
        (words, images, features, mask, *_), wanted = given
        return cls(
            words.questions.groups,
            len(words.tokens),
            len(words.pairs.owner),
            images.groups,
            len(wanted.cells),
            words.questions.width,
            images.width,
            0 if features is None else features.codes.shape[1],
            mask is not None,
        )

    def grown(self, needed: Capacity) -> Capacity:
        varying = ("words", "pairs", "images", "answers")
        if 0 < self.locations != needed.locations:
            needed = needed._replace(masked=True)
        return Capacity(
            *(
                has if has >= needs else int(needs * HEADROOM) if name in varying else needs
                for name, has, needs in zip(self._fields, self, needed, strict=True)
            )
        )


class PaddedBatch:
    """A batch of fixed shapes. The last question, word and image own all the filler."""

    def __init__(self, capacity: Capacity, like: TrainBatch) -> None:
        batch, wanted = like
        # At least one spare of each, and sizes that suit the GPU's matrix units.
        B, T = (count + 8 - count % 8 for count in (capacity.questions, capacity.words))
        images, tokens = capacity.images + 1, batch.words.tokens

        def grouping(groups: int, width: int, members: int) -> Grouping:
            return Grouping(groups, width, *tokens.new_empty(2, members))

        N = capacity.longest_question
        words = Words(tokens.new_empty(T), grouping(B, N, T), grouping(T, N, capacity.pairs))
        features = mask = None
        if batch.features is not None:
            codes, ranges = batch.features
            features = Coded(
                codes.new_zeros(images, capacity.locations, codes.shape[2]),
                None if ranges is None else ranges.new_zeros(images, *ranges.shape[1:]),
            )
            if capacity.masked:
                mask = codes.new_empty(images, capacity.locations, dtype=torch.bool)
        self.given = TrainBatch(
            Batch(words, grouping(images, capacity.largest_group, B), features, mask),
            BatchTargets(
                wanted.cells.new_empty(capacity.answers),
                wanted.weights.new_empty(capacity.answers),
                wanted.counted.new_empty(B),
                torch.empty_like(wanted.scale),
            ),
        )
        self._blank = [
            (target, torch.full_like(target, filler)) for target, filler in _lists(self.given)
        ]

    def hold(self, given: TrainBatch) -> None:
        targets, blanks = map(list, zip(*self._blank, strict=True))
        sources = [source for source, _ in _lists(given)]
        starts = [target[: len(source)] for target, source in zip(targets, sources, strict=True)]
        for kind in (slice(None, -3), slice(-3, None)):  # one kernel for each type of number
            torch._foreach_copy_(targets[kind], blanks[kind])
            torch._foreach_copy_(starts[kind], sources[kind])
        frame, batch = self.given.batch, given.batch
        if frame.features is None or batch.features is None:
            return
        images, locations = batch.features.codes.shape[:2]
        for target, source in zip(frame.features, batch.features, strict=True):
            if target is not None and source is not None:
                target[:images, : source.shape[1]] = source
                target[images:] = target[0]  # a real image, so that its values are usual ones
        if frame.mask is not None:
            frame.mask[:, :locations], frame.mask[:, locations:] = True, False
            if batch.mask is not None:
                frame.mask[:images, :locations] = batch.mask


def _lists(given: TrainBatch) -> list[tuple[Tensor, int]]:
    """The one-dimensional tensors with their fillers: the integers, then the three of floats."""
    (words, images, *_), wanted = given
    groupings = (words.questions, words.pairs, images)
    return [
        *((grouping.owner, grouping.groups - 1) for grouping in groupings),
        *((grouping.position, 0) for grouping in groupings),
        *((tensor, 0) for tensor in (words.tokens, *wanted)),
    ]


class GraphedStep:
    """Stands in for `learn`, which must leave its gradients in `.grad` and change nothing else."""

    def __init__(self, learn: Callable[[TrainBatch], Tensor], device: torch.device) -> None:
        self._learn, self._device = learn, device
        self._stream = torch.cuda.Stream(device)
        self._capacity = Capacity(*[0] * len(Capacity._fields))
        self._recorded: tuple[PaddedBatch, torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, given: TrainBatch) -> Tensor:
        """The result is overwritten by the next call."""
        capacity = self._capacity.grown(Capacity.of(given))
        if capacity != self._capacity:
            self._capacity, self._recorded = capacity, None
        self._recorded = self._recorded or self._record(given)
        frame, graph, result = self._recorded
        frame.hold(given)
        graph.replay()
        return result

    def _record(self, given: TrainBatch) -> tuple[PaddedBatch, torch.cuda.CUDAGraph, Tensor]:
        frame, graph = PaddedBatch(self._capacity, given), torch.cuda.CUDAGraph()
        frame.hold(given)
        torch.cuda.synchronize(self._device)
        with torch.random.fork_rng([self._device]), torch.cuda.stream(self._stream):
            self._learn(frame.given)  # libraries choose and load their kernels at the first call
            # The readers' threads go on using the GPU meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                result = self._learn(frame.given)
        return frame, graph, result
