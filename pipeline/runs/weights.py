"""A run's model: building it, and filling it with the best weights."""

import json
import re
from functools import partial

import torch

from pipeline.encoders.resnet.attention import SelfAttention
from pipeline.encoders.resnet.layout import end_of, output_shape, parse_blocks
from pipeline.encoders.resnet.network import Backbone
from pipeline.encoders.resnet.weights import ATTENTION
from pipeline.encoders.spec import Extraction, Identity, mismatch
from pipeline.errors import PipelineError
from pipeline.models.catalogue import build_model
from pipeline.models.interface import Model, Shape
from pipeline.runs.folder import BACKBONE, BEST, RESTORE, Run, Saved
from pipeline.runs.manifest import Tuning
from pipeline.store.reader import FeatureStore
from pipeline.system.devices import DTYPES, has_bf16
from pipeline.system.tensors import Tensors


def backbone_weights(run: Saved) -> Tensors:
    return run.tensors(BACKBONE)[0]


def attention_weights(run: Saved) -> Tensors:
    """The tuned self-attention, named as a store keeps it."""
    pattern = re.compile(r"backbone\.blocks\.(.*)\.attention\.(.*)")
    matches = ((pattern.fullmatch(name), value) for name, value in run.tensors(BEST)[0].items())
    return {f"{ATTENTION}{match[1]}.{match[2]}": value for match, value in matches if match}


def feature_shape(identity: Identity, tuning: Tuning | None) -> tuple[int, tuple[int, int] | None]:
    """The channels and the grid that the model sees."""
    if tuning is None or not isinstance(identity, Extraction):
        return identity.channels, identity.grid
    side, channels = output_shape(identity.backbone, tuning.stage, identity.size)
    return channels, (side, side)


def fresh_model(run: Saved, device: torch.device) -> Model:
    manifest, vocabulary = run.manifest, run.vocabulary()
    tuning = manifest.tuning
    # A bf16 run on hardware without it uses float32, which is both faster and more exact there.
    dtype = DTYPES[manifest.recipe.precision] if has_bf16(device) else torch.float32
    shape = Shape(
        len(vocabulary["words"]),
        manifest.word_units,
        len(vocabulary["answers"]),
        *feature_shape(manifest.identity, tuning),
        dtype,
        manifest.sentence_units,
        manifest.summary_units,
        manifest.priors,
        None if tuning is None else partial(_tuned_blocks, run, dtype),
        tuning is not None and tuning.modulation != "none",
        manifest.ground_units,
        manifest.reads_named,
    )
    return build_model(manifest.model, shape).to(device)


def _tuned_blocks(run: Saved, dtype: torch.dtype, question_units: int) -> Backbone:
    identity, tuning = run.manifest.identity, run.manifest.tuning
    assert tuning is not None and isinstance(identity, Extraction)
    name, forms = identity.backbone, (tuning.gamma_sigmoid, tuning.gamma_zero)
    attention = {
        place: SelfAttention(
            output_shape(name, place[0], identity.size)[1],
            tuning.modulation,
            question_units,
            *forms,
        )
        for place in parse_blocks(tuning.blocks, name)
    }
    last = end_of(name, tuning.stage)
    blocks = Backbone(name, backbone_weights(run), identity.cut, last, attention)
    blocks.cast_frozen(dtype)
    return blocks


def best_model(run: Saved, device: torch.device) -> tuple[Model, float | None]:
    """With the temperature that calibrates it, if training fitted one."""
    weights, note = run.tensors(BEST)
    with torch.random.fork_rng([]):  # loading a run must not move a caller's random stream
        model = fresh_model(run, device)
    load_state(model, weights, run)
    return model.eval(), json.loads(note or "{}").get("temperature")


def load_state(model: Model, weights: Tensors, run: Saved) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise PipelineError(
            f"The weights in {run.path} do not fit the model {run.manifest.model.model}: "
            f"{str(error).splitlines()[-1].strip()[:300]} If its code has changed, put that back. "
            + RESTORE
        ) from None


def check_store(run: Run, store: FeatureStore) -> None:
    if why := mismatch(run.manifest.identity, store.identity):
        raise PipelineError(
            f"The run {run.path} was trained on other features than those in {store.path}:{why}"
        )
