"""What a store's own encoder says about each answer. It never trains, so it is cached."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.encoders.encoder import native_precision
from pipeline.encoders.interface import Adapter
from pipeline.encoders.pretrained import adapter_of
from pipeline.encoders.spec import Extraction, describe
from pipeline.priors.grounding import Lexicon
from pipeline.store.coding import Coded
from pipeline.system.cache import Cache
from pipeline.system.hashes import json_hash
from pipeline.system.tensors import Tensors


class Found(NamedTuple):
    """For B questions, with A answers and X new ones."""

    summary: Tensor  # (B, S)
    priors: Tensor  # (B, P, A + X)
    places: Tensor | None = None  # of `Grounds`, for each run of rows on one picture
    answers: Tensor | None = None


Lookup = Callable[[NDArray, Sequence[str]], Found]  # from questions' rows and any new answers


class Source(Protocol):
    def read_coded(self, keys: Sequence[str]) -> tuple[Coded, Tensor | None]: ...


class Pairs(Protocol):
    """Each question's text and picture."""

    texts: list[str]
    text_of: NDArray
    keys: list[str]
    image_of: NDArray

    @property
    def source(self) -> Source: ...


class Prior:
    """`state` is what a run keeps: all that depends on its answers or its training pictures."""

    trust: tuple[float, ...]
    # What each costs, as a share of a picture's features. A text is a word or an answer.
    picture_share = question_share = text_share = 0.0

    def __init__(
        self,
        spec: Extraction,
        weights: Callable[[], tuple[Tensors, Tensors]],
        state: Tensors,
        device: torch.device,
    ) -> None:
        """`weights` gives the encoder's and its text side's, if they come to be needed."""
        self.spec, self._weights, self.state, self.device = spec, weights, state, device
        self._precision: str | None = None  # the device's own floating point
        if spec.precision == "fp32" or native_precision(spec, device) == "int8":
            self._precision = spec.precision

    def fit(
        self,
        answers: Sequence[str],
        training: Pairs,
        folders: Sequence[Path],
        lexicon: Lexicon | None = None,
    ) -> int:
        """Fill `state`. Return the summary's width. A `lexicon` asks for grounds, if it has any."""
        raise NotImplementedError

    def lookup(self, pairs: Pairs, folders: Sequence[Path]) -> Lookup:
        """Compute whatever the caches in `folders` lack."""
        raise NotImplementedError

    @staticmethod
    def cached_bytes(spec: Extraction, answers: int, pictures: int, questions: int) -> int:
        """About the most that its caches take for one vocabulary."""
        raise NotImplementedError

    @staticmethod
    def warnings(paths: Iterable[str], official: bool) -> list[str]:
        """Why a score on these pictures may mislead. `official` is for VQA's and GQA's answers."""
        return []

    def _adapter(self) -> Adapter:
        return adapter_of(self.spec, *self._weights())

    def _cache(self, folders: Sequence[Path], *depends_on: str, kind: str = "prior") -> Cache:
        same = describe(self.spec) | {"range": None, "window": None}  # a store may gain these later
        return Cache(folders, f"{kind}-{json_hash([same, self._precision, *depends_on])}")


def spoken(text: str) -> str:
    return text.replace("_", " ")


def chunks(items: list[int], size: int) -> list[list[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
