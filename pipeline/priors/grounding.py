"""Words, answers and a picture's places in one small space, so that a model can compare them.

The text tower takes a third as long for one word as the image tower does for a picture. So it
reads only the common words and answers. The vectors of the rest are estimated from the sentence
encoder's, by a linear map that is fitted to the common ones.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

UNITS, RIDGE = 192, 0.3
Reader = Callable[[Sequence[str]], Tensor]


class Lexicon(NamedTuple):
    words: Sequence[str]  # but for word 0, which is any unknown one
    common: Sequence[str]  # words and answers
    sentences: Reader


def text_vectors(texts: Sequence[str], lexicon: Lexicon, tower: Reader) -> tuple[Tensor, Tensor]:
    """Those of `texts`, and those of the common ones."""
    read, places = tower(lexicon.common), {text: at for at, text in enumerate(lexicon.common)}
    vectors = read[[places.get(text, 0) for text in texts]]
    if rare := [at for at, text in enumerate(texts) if text not in places]:
        given = [*lexicon.common, *(texts[at] for at in rare)]
        x, y = normalize(lexicon.sentences(given).float()), read - read.mean(0)
        x, others = (x - x[: len(y)].mean(0)).tensor_split([len(y)])
        weights = torch.linalg.solve(x.T @ x + RIDGE * torch.eye(x.shape[1]), x.T @ y)
        vectors[rare] = normalize(others @ weights + read.mean(0)).half().float()  # as cached ones
    return vectors, read


def basis_of(vectors: Tensor) -> Tensor:
    """(units, UNITS or fewer): the directions in which the texts differ most."""
    basis = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False).Vh[:UNITS].T
    signs = basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()  # LAPACK's are arbitrary
    return (basis * signs).contiguous()
