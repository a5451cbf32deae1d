"""The question encoder of Anderson et al.'s Bottom-Up and Top-Down model. The rest is top_down."""

import torch
from torch import Tensor, nn

from pipeline.models.grouping import Words


class RecurrentQuestion(nn.Module):
    units = 1024

    def __init__(self, d: int) -> None:
        super().__init__()
        self.gru = nn.GRU(d, self.units)

    def forward(self, w: Tensor, words: Words) -> tuple[Tensor, Tensor | None]:
        """From word vectors (T, d), return h_T (B, 1024): the state at the last real word."""
        lengths = torch.tensor(words.questions.counts)
        packed = nn.utils.rnn.pack_padded_sequence(
            words.questions.pad(w), lengths, batch_first=True, enforce_sorted=False
        )
        return self.gru(packed)[1][0], None
