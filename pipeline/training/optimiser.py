"""AMSGrad and Adamax through PyTorch's functions. Its classes import the compiler, for seconds."""

import torch
from torch import nn
from torch.optim.adam import adam
from torch.optim.adamax import adamax

from pipeline.models.interface import Model
from pipeline.settings import Recipe
from pipeline.system.tensors import Tensors

MOMENTS = {
    "amsgrad": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    "adamax": ("exp_avg", "exp_inf"),
}


class Optimiser:
    def __init__(self, model: Model, recipe: Recipe) -> None:
        self._kind = kind = recipe.optimizer
        inner = set(model.inner_parameters())
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._groups: list[tuple[dict[str, nn.Parameter], float]] = [
            ({name: p for name, p in trained.items() if (p in inner) == slow}, share)
            for slow, share in ((False, 1), (True, recipe.inner_rate))
        ]
        #: Everything to save, as NAME/MOMENT.
        self.state: Tensors = {}
        for name, p in trained.items():
            self.state |= {f"{name}/{moment}": torch.zeros_like(p) for moment in MOMENTS[kind]}
            # The fused kernel counts on the device, and the other on the host.
            self.state[f"{name}/step"] = torch.zeros(
                (), device=p.device if kind == "amsgrad" else "cpu"
            )

    def load(self, tensors: Tensors) -> None:
        for name, value in tensors.items():
            self.state[name].copy_(value)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group, share in self._groups:
            gradients = {name: p.grad for name, p in group.items() if p.grad is not None}
            if not gradients:
                continue
            parts = (*MOMENTS[self._kind], "step")
            state = ([self.state[f"{name}/{part}"] for name in gradients] for part in parts)
            tensors: list = [[group[name] for name in gradients], [*gradients.values()], *state]
            usual: dict = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}
            usual |= {"lr": rate * share, "maximize": False}
            if self._kind == "amsgrad":
                usual |= {"fused": True, "amsgrad": True}
                adam(*tensors, **usual)
            else:
                usual["foreach"] = True
                adamax(*tensors, **usual)
