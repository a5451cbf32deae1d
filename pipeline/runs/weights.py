"""A run's tensors, and the network that they fill."""

import re

import torch

from pipeline.encoders.resnet.attention import SelfAttention
from pipeline.encoders.resnet.layout import end_of, output_shape, parse_blocks
from pipeline.encoders.resnet.network import Backbone
from pipeline.encoders.resnet.weights import ATTENTION
from pipeline.encoders.spec import Extraction, Identity, describe
from pipeline.errors import PipelineError, differences
from pipeline.models.network import Network, Shape
from pipeline.runs.folder import BACKBONE, BEST, RESTORE, VOCABULARY, Run, Tuning
from pipeline.store.reader import FeatureStore
from pipeline.system.devices import DTYPES, has_bf16
from pipeline.system.tensors import Tensors, checked_tensors, load_tensors
from pipeline.text.vocabulary import Vocabulary


def load_vocabulary(run: Run) -> Vocabulary:
    return Vocabulary(**run.read_json(VOCABULARY))


def backbone_weights(run: Run) -> Tensors:
    file, expected = run.path / BACKBONE, run.manifest.backbone_hash
    return checked_tensors(file.read_bytes, expected, str(file), RESTORE) if expected else {}


def best_weights(run: Run) -> Tensors:
    if not (run.path / BEST).exists():
        raise PipelineError(
            f"{run.path} has not finished an epoch yet. Repeat its training command to continue it."
        )
    return load_tensors(run.path / BEST, RESTORE)[0]


def attention_weights(run: Run) -> Tensors:
    """The tuned self-attention, named as a store keeps it."""
    pattern = re.compile(r"backbone\.blocks\.(.*)\.attention\.(.*)")
    matches = ((pattern.fullmatch(name), value) for name, value in best_weights(run).items())
    return {f"{ATTENTION}{match[1]}.{match[2]}": value for match, value in matches if match}


def feature_shape(identity: Identity, tuning: Tuning | None) -> tuple[int, tuple[int, int] | None]:
    """The channels and the grid that the model sees."""
    if tuning is None or not isinstance(identity, Extraction):
        return identity.channels, identity.grid
    side, channels = output_shape(identity.backbone, tuning.stage, identity.size)
    return channels, (side, side)


def build_network(run: Run, vocabulary: Vocabulary, device: torch.device) -> Network:
    """The run's network, with fresh weights."""
    manifest = run.manifest
    identity, tuning = manifest.identity, manifest.tuning
    sizes = (len(vocabulary.words), manifest.word_units, len(vocabulary.answers))
    # A bf16 run on hardware without it uses float32, which is both faster and more exact there.
    dtype = DTYPES[manifest.recipe.precision] if has_bf16(device) else torch.float32
    network = Network(manifest.model, Shape(*sizes, *feature_shape(identity, tuning)), dtype)
    if tuning is not None and isinstance(identity, Extraction):
        name = identity.backbone
        attention = {
            place: SelfAttention(
                output_shape(name, place[0], identity.size)[1],
                tuning.modulation,
                network.question.units,
                tuning.gamma_sigmoid,
                tuning.gamma_zero,
            )
            for place in parse_blocks(tuning.blocks, name)
        }
        last = end_of(name, tuning.stage)
        rest = Backbone(name, backbone_weights(run), identity.cut, last, attention)
        network.attach(rest, modulated=tuning.modulation != "none")
    return network.to(device)


def check_store(run: Run, store: FeatureStore) -> None:
    if changed := differences(describe(run.manifest.identity), describe(store.identity)):
        raise PipelineError(
            f"The run {run.path} was trained on other features than those in {store.path}:"
            f"{changed}\nUse a store made with the run's settings, or train another --run."
        )
