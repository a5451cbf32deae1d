"""Adding a pretrained network's score for each answer to a model's logits."""

import torch
from torch import Tensor, nn

from pipeline.models.classifier import with_new_answers
from pipeline.models.interface import Batch, Model, Output, Shape, Start, WordVectors
from pipeline.questions.named import OFFERED

TRUST_GAIN, NAMED_GAIN, OFFERED_BONUS = 0.3, 0.9, 3.0


class Trust(nn.Linear):
    """How far to follow each prior, as a function of the question."""

    start: Tensor

    def __init__(self, units: int, shape: Shape) -> None:
        super().__init__(units, len(shape.priors))
        self.register_buffer("start", torch.tensor(shape.priors))
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def add(self, logits: Tensor, question: Tensor, priors: Tensor) -> Tensor:
        if new := priors.shape[2] - logits.shape[1]:
            logits = with_new_answers(logits, new)
        weights = self.start + TRUST_GAIN * self(question).float()  # (B, priors)
        logits = logits.float()
        for weight, prior in zip(weights.split(1, 1), priors.unbind(1), strict=True):
            logits = torch.addcmul(logits, weight, prior)
        return logits


class Named(nn.Linear):
    """A question may offer an answer ("CT or MRI?") or rule it out ("What is on the bed?")."""

    def __init__(self, units: int) -> None:
        super().__init__(units, 2)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def add(self, logits: Tensor, question: Tensor, named: Tensor) -> Tensor:
        anywhere, offered = (NAMED_GAIN * self(question).float()).chunk(2, 1)
        answers, kinds = named.unbind(2)
        known = answers < logits.shape[1]  # a model without answer vectors scores no new ones
        answers, kinds = answers * known, kinds * known
        bonus = anywhere * (kinds > 0) + (OFFERED_BONUS + offered) * (kinds == OFFERED)
        return logits.float().scatter_add(1, answers, bonus)


class WithPriors(Model):
    """Any model that does not use the priors itself."""

    def __init__(self, model: Model, shape: Shape) -> None:
        super().__init__(model.settings, shape)
        self.model, self.words = model, WordVectors(shape)
        self.trust = Trust(shape.word_units, shape)

    def prepare(self, start: Start) -> None:
        self.words.weight.copy_(start.word_vectors)
        self.model.prepare(start)

    def inner_parameters(self) -> list[nn.Parameter]:
        return [*self.model.inner_parameters(), *self.words.parameters()]

    def forward(self, batch: Batch) -> Output:
        assert batch.priors is not None
        output = self.model(batch)
        output = output if isinstance(output, Output) else Output(output)
        question = batch.words.questions.mean(self.words(batch.words))
        return output._replace(logits=self.trust.add(output.logits, question, batch.priors))
