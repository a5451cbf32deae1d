"""What a `finetune` run's self-attention has learnt."""

from typing import Any

from pipeline.encoders.resnet.attention import SelfAttention
from pipeline.models.top_down import TopDownModel
from pipeline.runs.folder import BEST
from pipeline.training.loop import Trainer


def describe_attention(trainer: Trainer) -> dict[str, Any]:
    """Its size, and each layer's γ. A modulated γ is the mean over a batch of questions."""
    network = trainer.state.network.eval()
    assert isinstance(network, TopDownModel)
    network.load_state_dict(trainer.run.tensors(BEST)[0])
    rows = trainer.plan(1)[0]
    words = trainer.examples.batch(rows).to(trainer.ranks.device).words
    state, _ = network.question(network.embedding(words), words)
    layers = {
        name.split(".")[2]: layer
        for name, layer in network.named_modules()
        if isinstance(layer, SelfAttention)
    }
    return {
        "attention_parameters": sum(p.numel() for a in layers.values() for p in a.parameters()),
        "gamma": {
            block: float(a.gamma_for(state).mean() if a.modulation == "gamma" else a.gamma)
            for block, a in layers.items()
        },
    }
