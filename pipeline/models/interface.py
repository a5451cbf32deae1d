"""What a model is given, and what it returns. docs/models.md describes this for users."""

from collections.abc import Callable, Iterable
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.encoders.resnet.network import Backbone
from pipeline.models.grouping import Grouping, Words
from pipeline.settings import ModelSettings
from pipeline.store.coding import Coded
from pipeline.system.prefetch import map_tensors

NEVER = -30.0  # the first logit of an answer that no training question has
Input = Literal["word_vectors", "sentences", "features", "priors", "grounds", "named"]


class Shape(NamedTuple):
    """What the data and the store decide."""

    words: int
    word_units: int
    answers: int
    channels: int
    grid: tuple[int, int] | None  # None for a list of boxes
    dtype: torch.dtype = torch.float32  # of the arithmetic; weights stay float32
    sentence_units: int = 0
    summary_units: int = 0
    priors: tuple[float, ...] = ()  # how far each is trusted at first
    # `finetune`: makes the ResNet's blocks after the cut, given the width of a question's state.
    blocks: Callable[[int], Backbone] | None = None
    modulated: bool = False  # whether those blocks depend on the question
    ground_units: int = 0
    named: bool = False  # whether batches say which answers a question names


class Grounds(NamedTuple):
    """Vectors whose products say how alike an encoder that knows text finds these things."""

    places: Tensor  # (I, 1 + K, D): the whole picture, and then its places
    words: Tensor  # (T, D)
    by_image: Grouping  # the words of all the questions on each image
    answers: Tensor  # (answers + X, D)


class Batch(NamedTuple):
    words: Words
    images: Grouping  # the questions on each image
    features: Coded | None  # None for a model without the image
    mask: Tensor | None  # (I, K) real locations; None when all are
    sentences: Tensor | None = None  # (B, U): a frozen encoder's reading of each question
    summary: Tensor | None = None  # (B, S): the image encoder's own view of the whole picture
    priors: Tensor | None = None  # (B, priors, answers + X)
    new_answers: Tensor | None = None  # (X, units): vectors of choices that were never trained
    grounds: Grounds | None = None
    named: Tensor | None = None  # (B, M, 2): an answer that the question names, and how; or zeros

    def to(self, device: torch.device) -> Batch:
        return map_tensors(lambda tensor: tensor.to(device), self)

    def maps(self) -> tuple[Tensor, Tensor]:
        """Each question's features (B, K, C), and which of its locations are real (B, K)."""
        assert self.features is not None
        v = self.features.decode()
        mask = v.new_ones(v.shape[:2], dtype=torch.bool) if self.mask is None else self.mask
        return self.images.spread(v), self.images.spread(mask)


class Output(NamedTuple):
    logits: Tensor  # (B, answers), or (B, answers + X) from a model that scores new answers
    attention: Tensor | None = None  # (B, K)
    word_weights: Tensor | None = None  # (B, branches, N)
    relations: Tensor | None = None  # (I, K, K); (B, K, K) when modulated


class Start(NamedTuple):
    """What is known before the first step."""

    word_vectors: Tensor  # (words, word_units)
    answer_vectors: Tensor  # (answers, units): centred, and of one length
    answer_bias: Tensor  # (answers,) the logits of a model that knows only their frequencies
    # Batches on a sample of the training images, with at most so many questions on each.
    sample: Callable[[int], Iterable[Batch]]


class WordVectors(nn.Embedding):
    """Trained vectors for the words of a batch, and pretrained ones for words new to the run."""

    def __init__(self, shape: Shape, dropout: float = 0) -> None:
        super().__init__(shape.words, shape.word_units)
        self.dropout = dropout

    def forward(self, words: Words) -> Tensor:  # type: ignore[override]
        """(T, word_units). `words.questions.pad` makes that (B, N, word_units)."""
        w = super().forward(words.tokens)
        if self.training and self.dropout:  # to the zero vector of an unknown word
            w = w * (torch.rand(len(w), 1, device=w.device) >= self.dropout)
        return w if words.unseen is None else w + words.unseen


class TrainingDefaults(NamedTuple):
    """What a model's derived settings start from. training/defaults.py scales them by the data."""

    classifier_width: int = 1024
    batch_factor: int = 1  # a batch has about this times the square root of the questions
    rate_factor: float = 1.0
    patience: int = 4  # the fewest epochs without progress that end it
    dropout: float = 0.3  # on small data
    inner_rate: float = 0.2  # on small data
    questions_per_thread: int = 0  # where steps are so small that threads wait for each other


class Model(nn.Module):
    """A subclass builds its layers in `__init__`, and defines `forward`. The rest is optional."""

    #: What it takes, beside its questions' words. Only that is prepared and saved:
    #: pretrained `word_vectors`, or else a frozen encoder's `sentences`; `features`; `priors`, and
    #: with them `grounds`; `named`.
    #: Priors that it does not take are added to its logits.
    inputs: ClassVar[tuple[Input, ...]] = ("word_vectors", "features")
    defaults: ClassVar[TrainingDefaults] = TrainingDefaults()
    #: Which of the built-in model settings it reads. Any other is refused.
    reads: ClassVar[tuple[str, ...]] = ("dropout",)
    #: Whether a step has fixed shapes, never waits for the host, and so can be a CUDA graph.
    graphable: ClassVar[bool] = False
    #: Whether its matrices are kept to bfloat16's precision, which halves them in a pack.
    rounded: ClassVar[bool] = False
    #: (answers,) which it had no question to learn from, if it may have such answers.
    untrained: Tensor | None

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__()
        self.settings, self.shape = settings, shape
        self.register_buffer("untrained", None)

    @classmethod
    def reads_features(cls, settings: ModelSettings) -> bool:
        return "features" in cls.inputs and settings.image

    def forward(self, batch: Batch) -> Output | Tensor:
        """The logits (B, answers), alone or with what explains them."""
        raise NotImplementedError

    def prepare(self, start: Start) -> None:
        """Called once, before the first step. What it sets must be a parameter or a buffer."""
        for module in self.modules():
            if isinstance(module, WordVectors):
                module.weight.copy_(start.word_vectors)

    def condense(self, features: Coded) -> Tensor | None:
        """Fewer locations that serve it as well, which training then keeps in memory."""
        return None

    def inner_parameters(self) -> list[nn.Parameter]:
        """Those that `inner_rate` slows down."""
        return []


def arithmetic(shape: Shape, batch: Batch) -> torch.autocast:
    device = batch.words.tokens.device.type
    return torch.autocast(device, torch.bfloat16, enabled=shape.dtype == torch.bfloat16)


def apply(model: nn.Module, shape: Shape, batch: Batch) -> Output:
    """Call a model, or its wrapper for several devices, in the run's precision."""
    with arithmetic(shape, batch):
        output = model(batch)
    return output if isinstance(output, Output) else Output(output)
