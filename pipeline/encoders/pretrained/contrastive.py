"""SigLIP's and CLIP's shared space, for stored features and for texts."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.encoders.pretrained.families import SIGLIP
from pipeline.encoders.pretrained.linear import native_dtype
from pipeline.encoders.pretrained.source import Config
from pipeline.encoders.pretrained.tokens import TOKENIZER, Splitter, packed
from pipeline.encoders.pretrained.transformer import Parts, TextTransformer
from pipeline.system.tensors import Tensors

LOCAL_SIDE = 7
HEAD = "head."  # the tensors that pictures need start with this; only texts need the rest


class Contrastive:
    """Vectors are float32, on the device, and not of unit length. Threads may share one.

    `int8` is for the text tower, on a CPU.
    """

    def __init__(
        self,
        config: Config,
        weights: Tensors,
        device: torch.device,
        dtype: torch.dtype | None = None,
        int8: bool = False,
    ) -> None:
        self.device, self._siglip = device, config["family"] == SIGLIP
        self._side = config["size"] // config["patch"]
        self._parts = Parts(weights, config["text"], device, dtype or native_dtype(device), int8)
        head = self._parts.under(HEAD)._replace(shape=config["vision"], int8=False)
        self._out, self._norm = head.linear("out"), head.norm("norm")
        self.units = len(head.weights["out.bias"])
        if self._siglip:
            self._probe, self._value = head.weights["probe"].to(device), head.linear("value")
            self._up, self._down = head.linear("up", head.shape["activation"]), head.linear("down")

    @torch.no_grad()
    def pooled(self, features: Tensor) -> Tensor:
        """(I, K, C) to (I, D): the model's own vector for each picture."""
        x = features.to(self.device, torch.float32)
        if not self._siglip:
            return self._head(x[:, -1])
        mixed = (self._probe @ x.mT).softmax(-1) @ x  # (I, H, C)
        values = self._value(mixed).unflatten(-1, (len(self._probe), -1))  # (I, H, H, C / H)
        return self._head(values.diagonal(dim1=1, dim2=2).mT.flatten(1))

    @torch.no_grad()
    def local(self, features: Tensor) -> Tensor:
        """(I, K, C) to (I, 49, D): each of 7×7 places, as if it were the whole picture."""
        x = features[:, : self._side**2].to(self.device, torch.float32)
        # As a product, since mps pools only by whole factors.
        shares = functional.adaptive_avg_pool1d(torch.eye(self._side), LOCAL_SIDE).T.contiguous()
        x = torch.kron(shares, shares).to(self.device) @ x
        return self._head(self._value(x) if self._siglip else x)

    def _head(self, x: Tensor) -> Tensor:
        if not self._siglip:
            return self._out(self._norm(x)).float()
        x = self._out(x).float()
        return self._down(self._up(self._norm(x)), x)

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Tensor:
        """(A, D). A text is cut to the model's length."""
        split, tower, projection = self._reader
        if self._siglip:  # it was trained on lower case, padded and unmasked, and reads the end
            length, pad = len(tower.positions), self._parts.shape["pad"]
            rows = [ids + [pad] * (length - len(ids)) for ids in split([t.lower() for t in texts])]
            ends = [length - 1] * len(rows)
        else:
            rows, end = [ids or [0] for ids in split(texts)], self._parts.shape["end"]
            ends = [_end(ids, end) for ids in rows]
        vectors = torch.empty(len(rows), self.units, device=self.device)
        for part in packed(rows, self.device):
            at = part.firsts + torch.tensor(ends[part.texts], device=self.device)
            vectors[part.texts] = projection(tower.read(part, not self._siglip)[at])
        return vectors

    @cached_property
    def _reader(self) -> tuple[Splitter, TextTransformer, Callable[[Tensor], Tensor]]:
        split, parts = Splitter(self._parts.weights[TOKENIZER]), self._parts.under("encoder.")
        return split, TextTransformer(parts), parts._replace(int8=False).linear("projection")


def _end(ids: list[int], end: int | None) -> int:
    """Where CLIP reads a text's vector."""
    end = max(ids) if end is None else end
    return ids.index(end) if end in ids else len(ids) - 1
