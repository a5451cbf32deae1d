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
from PIL import Image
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
    Uninitialized,
    colour,
    grey,
    library,
)
from pipeline.encoders.spec import IMAGENET_MEAN, IMAGENET_SPREAD
from pipeline.encoders.tokens import TOKENIZER, Splitter, as_tensor, read_tokenizer, special_token
from pipeline.errors import PipelineError
from pipeline.system.console import say
from pipeline.system.tensors import Tensors

BACKBONES = {
    "siglip_vision_model": SIGLIP,
    "clip_vision_model": CLIP,
    "dinov2_with_registers": DINOV2,
}
ANSWERING, VISION = "BlipForQuestionAnswering", "vision_model."
IMAGE_TOWER = re.compile(r"(.*\.)?(vision_model|vision_tower|vision_encoder)\.")
# Keys that could name code or files to fetch, and those that decide no feature.
IGNORED: tuple[str, ...] = (
    "auto_map",
    "_implementation",
    "quantization_config",
    "transformers_weights",
)
IGNORED += (
    "_name_or_path",
    "transformers_version",
    "dtype",
    "architectures",
    "id2label",
    "label2id",
)
UNUSED = re.compile(r"(^|\.)(pooler\.|mask_token$|num_batches_tracked$|logit_(scale|bias)$)")


class UnfitTensorError(ValueError):
    """One is missing, or has another shape than the settings call for."""


def essentials(config: Config) -> Config:
    kept = {key: value for key, value in config.items() if not key.endswith(IGNORED)}
    return {key: essentials(part) if isinstance(part, dict) else part for key, part in kept.items()}


def settings_of(config: Config) -> Any:
    """Always of one of transformers' own classes."""
    with library("transformers") as transformers:
        if (kind := config.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise PipelineError(
                f"transformers {transformers.__version__} has no model of type '{kind}', and a "
                "checkpoint's own code is never run. Choose another checkpoint."
            )
        if _wraps_another(config):
            raise ValueError(
                f"a '{kind}' model is built around another one, which may be named alone"
            )
        return transformers.CONFIG_MAPPING[kind].from_dict(essentials(config))


def _wraps_another(config: Config) -> bool:
    """Such settings make transformers fetch a backbone, or hand arguments to timm unchecked."""
    wraps = config.get("backbone") or "timm" in str(config.get("model_type"))
    return bool(wraps) or any(_wraps_another(v) for v in config.values() if isinstance(v, dict))


def build(kind: Any, settings: Any, tensors: Tensors) -> Any:
    """`kind` is a class, its name, or None for the settings' model without any task's head."""
    with library("transformers") as transformers:
        kind = (
            getattr(transformers, kind) if isinstance(kind, str) else kind or _model_class(settings)
        )
        if not tensors:
            with Uninitialized():
                return kind(settings).eval()
        model, report = kind.from_pretrained(
            None,
            config=settings,
            state_dict=dict(tensors),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to name the tensor here
        )
    if wrong := sorted(report["mismatched_keys"]):
        name, found, wanted = wrong[0]
        raise UnfitTensorError(
            f"{name} is {tuple(found)}, but its settings call for {tuple(wanted)}"
        )
    if missing := [name for name in report["missing_keys"] if not UNUSED.search(name)]:
        raise UnfitTensorError(f"it lacks the tensor {min(missing)}")
    return model


def _model_class(settings: Any) -> Any:
    with library("transformers") as transformers:
        if type(settings) in transformers.MODEL_MAPPING:
            found = transformers.MODEL_MAPPING[type(settings)]
            return found[0] if isinstance(found, tuple | list) else found
        return getattr(transformers, type(settings).__name__.removesuffix("Config") + "Model")


def without_prior(checkpoint: Checkpoint, has: str) -> None:
    say(f"'{checkpoint.name}' has {has}, so its features come without a prior for answers.")


class Transformers(Adapter):
    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        return "model_type" in checkpoint.json(CONFIG)

    @staticmethod
    def describe(checkpoint: Checkpoint, size: int | None) -> Description:
        given = checkpoint.json(CONFIG)
        seeing, kind = _seeing(settings_of(given)), given["model_type"]
        name = _model_class(seeing).main_input_name
        if name != "pixel_values" or getattr(seeing, "is_encoder_decoder", False):
            raise PipelineError(
                f"'{checkpoint.name}' is a model of type '{kind}', which gives no map of a "
                "picture. Choose an image encoder, such as a ViT, DINOv2, ConvNeXt, CLIP or SigLIP."
            )
        colour([0] * getattr(seeing, "num_channels", 3))
        answers = kind == "blip" and ANSWERING in (given.get("architectures") or [ANSWERING])
        backbone = BLIP if answers else BACKBONES.get(kind, kind)
        own, resampling, mean, spread, bgr = _preprocessing(checkpoint, backbone, seeing)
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
        if not hasattr(_model_class(self._settings()), "get_text_features"):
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


def _preprocessing(checkpoint: Checkpoint, backbone: str, seeing: Any) -> tuple[Any, ...]:
    """The size, the filter, the mean, the spread, and whether blue comes first.

    Each processor has switches of its own, so they are measured on plain pictures.
    """
    given = checkpoint.json("preprocessor_config.json") or checkpoint.json("processor_config.json")
    given = {
        k: v for k, v in essentials(given.get("image_processor", given)).items() if v is not None
    }
    kind = _processor_class(given, backbone)
    if not given:
        say(f"'{checkpoint.name}' has no preprocessor_config.json, so the usual one is used.")
    if backbone == DINOV2:  # it borrows a processor whose own statistics are CLIP's
        given = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_SPREAD} | given
    one_band = getattr(seeing, "num_channels", 3) == 1
    processor = kind.from_dict(given | {"do_convert_rgb": False})
    plain = [Image.new("RGB", (256, 256), name) for name in ("black", "white", "red")]
    x = processor([p.convert("L") if one_band else p for p in plain], return_tensors="pt")[
        "pixel_values"
    ]
    if x.ndim == 3:  # patches
        own, x = int(x.shape[1] ** 0.5) * seeing.patch_size, x[:, 0, :3].double()
    else:
        own, x = x.shape[2], x[:, :, x.shape[2] // 2, x.shape[3] // 2].double()
    if not (given.keys() & {"size", "crop_size"} and processor.do_resize) and backbone != DINOV2:
        own = size if isinstance(size := getattr(seeing, "image_size", None), int) else own
    bgr = not one_band and bool(x[2, 0] == x[0, 0])
    black, white, _ = x.flip(1) if bgr else x
    statistics = (-black / (white - black) + 0, 1 / (white - black))
    mean, spread = (colour([round(value, 5) for value in part.tolist()]) for part in statistics)
    return own, Image.Resampling(int(processor.resample)).name.lower(), mean, spread, bgr


def _processor_class(given: Config, backbone: str) -> Any:
    named = given.get("image_processor_type") or given.get("feature_extractor_type") or ""
    named = named.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    with library("transformers") as transformers:
        if named.endswith(("ImageProcessor", "ImageProcessorPil")) and hasattr(transformers, named):
            return getattr(transformers, named)
        usual = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
        kinds = usual.get(backbone.removesuffix("-vqa"), {})
        if not kinds and not given.keys() >= {"image_mean", "image_std"}:
            raise ValueError("no preprocessor_config.json says how its pictures are prepared")
        return getattr(transformers, kinds.get("torchvision", "ViTImageProcessor"))
