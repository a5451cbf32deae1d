"""transformers' vision models, alone or as the image tower of a model that also reads.

Tensors keep the names that they have in the checkpoint, which later releases of transformers go on
reading, and not those in memory, which they change.
"""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.encoders.accelerate.attention import OpenedAttention
from pipeline.encoders.accelerate.linear import linear_layer
from pipeline.encoders.checkpoint import CONFIG, Checkpoint, Config
from pipeline.encoders.defaults import BLIP, CLIP, DINOV2, SIGLIP
from pipeline.encoders.interface import (
    Adapter,
    Description,
    Features,
    Network,
    colour,
    grey,
)
from pipeline.encoders.libraries.transformers.building import (
    UnfitTensorError,
    build,
    check_plain,
    essentials,
    model_class,
    settings_of,
)
from pipeline.encoders.libraries.transformers.preprocessing import preprocessing
from pipeline.encoders.tokens import TOKENIZER, Splitter, as_tensor, read_tokenizer, special_token
from pipeline.errors import PipelineError
from pipeline.system.console import say

BACKBONES = {
    "siglip_vision_model": SIGLIP,
    "clip_vision_model": CLIP,
    "dinov2_with_registers": DINOV2,
}
ANSWERING, VISION = "BlipForQuestionAnswering", "vision_model."
IMAGE_TOWER = re.compile(r"(.*\.)?(vision_model|vision_tower|vision_encoder)\.")


def without_prior(checkpoint: Checkpoint, has: str) -> None:
    say(f"'{checkpoint.name}' has {has}, so its features come without a prior for answers.")


class Transformers(Adapter):
    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        return "model_type" in checkpoint.json(CONFIG)

    @staticmethod
    def describe(checkpoint: Checkpoint, size: int | None) -> Description:
        given = checkpoint.json(CONFIG)
        check_plain(checkpoint, given)
        seeing, kind = _seeing(settings_of(given)), given["model_type"]
        name = model_class(seeing).main_input_name
        video = any(hasattr(seeing, key) for key in ("num_frames", "frames_per_clip"))
        if video or name != "pixel_values" or getattr(seeing, "is_encoder_decoder", False):
            fault = "is for video" if video else "gives no map of a picture"
            raise PipelineError(
                f"'{checkpoint.name}' is a model of type '{kind}', which {fault}. Choose an image "
                "encoder, such as a ViT, DINOv2, ConvNeXt, CLIP or SigLIP."
            )
        colour([0] * getattr(seeing, "num_channels", 3))
        answers = kind == "blip" and ANSWERING in (given.get("architectures") or [ANSWERING])
        backbone = BLIP if answers else BACKBONES.get(kind, kind)
        own, resampling, mean, spread, bgr = preprocessing(checkpoint, backbone, seeing)
        config = {"model": essentials(given), "bgr": bgr, "answers": answers}
        return Description(backbone, config, size or own, resampling, mean, spread)

    def read(self, checkpoint: Checkpoint) -> None:
        tensors, settings = checkpoint.tensors(*self.weight_files), self._settings()
        towers = {name: found for name in tensors if (found := IMAGE_TOWER.match(name))}
        # Some towers' classes hold all their layers under that same name again.
        nested = dict(build(None, _seeing(settings), {}).named_children())
        self.vision = {
            name[found.start(2) if found[2] in nested else found.end() :]: tensors[name]
            for name, found in towers.items()
        } or tensors
        if not hasattr(settings, "text_config"):
            return None
        self.text = {name: tensor for name, tensor in tensors.items() if name not in towers}
        if not self.config["answers"] and not self._is_contrastive():
            self.text = {}
            return without_prior(checkpoint, "no text model that scores texts against its features")
        if (tokenizer := read_tokenizer(checkpoint)) is None:
            self.text = {}
            return without_prior(checkpoint, "no tokenizer")
        reading, pad = settings.text_config, special_token(checkpoint, tokenizer, "pad")
        self.config = self.config | {"pad": (reading.pad_token_id or 0) if pad is None else pad}
        self.text[TOKENIZER] = as_tensor(
            tokenizer, reading.max_position_embeddings, reading.vocab_size
        )
        if self.config["answers"]:
            self.text_side(ANSWERING)  # refuses tensors that do not fit
        return None

    def image_tower(self) -> Network:
        seeing = _seeing(self._settings())
        seeing.vision_use_head = False  # SigLIP's, which `image_head` runs on stored features
        model = build(None, seeing, self.vision)
        if self.config["answers"]:
            for layer in model.encoder.layers:
                layer.self_attn.forward = partial(_blip_attention, layer.self_attn)
        return Network(model, self._features(model))

    def image_head(self) -> Network:
        tower = build(None, _seeing(self._settings(layers=0)), self.vision)
        weight, bias = (self.text.get(f"visual_projection.{part}") for part in ("weight", "bias"))
        last = nn.Identity() if weight is None else linear_layer(weight, bias)
        pool = getattr(tower, "head", None) or getattr(tower, "pooler", None)
        if pool and isinstance(getattr(pool, "attention", None), nn.MultiheadAttention):
            pool.attention = OpenedAttention(pool.attention)

        def run(x: Features) -> Tensor:
            return last(pool(x.tokens()) if pool else tower.post_layernorm(x.prefix[:, 0]))

        return Network(nn.ModuleList([tower, last]), run)

    def text_tower(self) -> tuple[Network, Callable[[str], list[int]]]:
        model, split = self.text_side(), Splitter(self.text[TOKENIZER])
        length, pad = model.config.text_config.max_position_embeddings, self.config["pad"]

        def ids_of(text: str) -> list[int]:
            if not model.config.model_type.startswith("siglip"):
                return split([text])[0] or [pad]
            (ids,) = split([text.lower()])  # it was trained on lower case, padded and unmasked
            return ids + [pad] * (length - len(ids))

        def run(ids: Tensor) -> Tensor:
            return model.get_text_features(input_ids=ids).pooler_output

        return Network(model, run), ids_of

    def text_side(self, kind: str | None = None) -> Any:
        """The whole model but for the image tower's layers, whose work a store holds."""
        vision = {VISION + name.removeprefix(VISION): t for name, t in self.vision.items()}
        return build(kind, self._settings(layers=0), vision | self.text)

    def _settings(self, layers: int | None = None) -> Any:
        settings = settings_of(self.config["model"])
        if layers is not None:
            settings.vision_config.num_hidden_layers = layers
        return settings

    @torch.no_grad()
    def _is_contrastive(self) -> bool:
        """Whether it has vectors for texts, and `image_head` gives its own vector for a picture."""
        if not hasattr(model_class(self._settings()), "get_text_features"):
            return False
        if not any(name.startswith("text_model.") for name in self.text):
            return False
        x = torch.linspace(-1, 1, 3 * self.size**2).view(1, 3, self.size, self.size)
        try:
            model = self.text_side()
            ours = self.image_head().run(self._features(model.vision_model)(x))
            theirs = model.get_image_features(**self._inputs(model.vision_model)(x)).pooler_output
            return ours.shape == theirs.shape and ours.allclose(theirs, atol=1e-4)
        except UnfitTensorError:
            raise
        except Exception:  # it is built in another way than CLIP and SigLIP are
            return False

    def _inputs(self, model: Any) -> Callable[[Tensor], Config]:
        takes, settings = inspect.signature(model.forward).parameters, model.config
        one_band, bgr = getattr(settings, "num_channels", 3) == 1, self.config["bgr"]

        def inputs(x: Tensor) -> Config:
            given: Config = {"pixel_values": grey(x) if one_band else x.flip(1) if bgr else x}
            if "interpolate_pos_encoding" in takes:
                given["interpolate_pos_encoding"] = True
            if settings.model_type == "vit_mae":  # it would drop patches, and shuffle the rest
                settings.mask_ratio, count = 0.0, (x.shape[2] // settings.patch_size) ** 2
                given["noise"] = torch.arange(count, device=x.device).expand(len(x), -1)
            if "spatial_shapes" in takes:  # SigLIP 2 for any resolution takes its patches cut out
                patches = x.unfold(2, *[settings.patch_size] * 2).unfold(
                    3, *[settings.patch_size] * 2
                )
                given["pixel_values"] = patches.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
                given["spatial_shapes"] = torch.tensor([patches.shape[2:4]] * len(x))
                given["pixel_attention_mask"] = None
            return given

        return inputs

    def _features(self, model: Any) -> Callable[[Tensor], Features]:
        inputs, patch = self._inputs(model), getattr(model.config, "patch_size", None)
        patches = (self.size // patch) ** 2 if isinstance(patch, int) else 0

        def run(x: Tensor) -> Features:
            y = model(**inputs(x), return_dict=True).last_hidden_state
            if y.ndim == 4:
                return Features.of_maps(y.permute(0, 2, 3, 1) if y.shape[2] == y.shape[3] else y)
            extra = y.shape[1] - patches  # negative where patches merge, as in Swin
            return Features.of_tokens(y, extra if patches and extra >= 0 else None)

        return run


def _blip_attention(layer: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    """transformers spells BLIP's out, which is slower, and on a GPU keeps all the scores."""
    parts = layer.qkv(hidden_states).unflatten(-1, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(*parts)
    return layer.projection(attended.transpose(1, 2).flatten(2)), None


def _seeing(settings: Any) -> Any:
    return getattr(settings, "vision_config", settings)
