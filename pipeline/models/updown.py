"""Anderson et al.'s Bottom-Up and Top-Down model: a GRU here, and the rest in top_down.py."""

import torch
from torch import Tensor, nn

from pipeline.models.grouping import Words
from pipeline.models.top_down import TopDownModel


class UpDownModel(TopDownModel):
    def question_encoder(self) -> tuple[nn.Module, int]:
        return RecurrentQuestion(self.shape.word_units), RecurrentQuestion.units


class RecurrentQuestion(nn.Module):
    units = 1024

    def __init__(self, d: int) -> None:
        super().__init__()
        self.gru = nn.GRU(d, self.units)

    def forward(self, w: Tensor, words: Words) -> tuple[Tensor, Tensor | None]:
        """From word vectors (T, d), return h_T (B, 1024): the state at the last real word."""
        questions = words.questions
        padded = questions.pad(w).transpose(0, 1)
        if torch.compiler.is_exporting():  # one question, so none of it is padding
            return self.gru(padded)[1][0], None
        if w.device.type != "cpu":  # packing needs the lengths on the host, which would wait
            last = questions.owner.new_zeros(questions.groups)
            last.scatter_reduce_(0, questions.owner, questions.position, "amax")
            states = self.gru(padded)[0].to(w.dtype)
            return states.take_along_dim(last[None, :, None], 0)[0], None
        lengths = questions.counts().cpu()
        packed = nn.utils.rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False)
        return self.gru(packed)[1][0], None
