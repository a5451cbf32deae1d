"""open_clip's models, whose towers may in turn be timm's and transformers', as BiomedCLIP's are."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.encoders.checkpoint import CONFIG, WEIGHTS, Checkpoint, Config
from pipeline.encoders.interface import (
    Adapter,
    Description,
    Features,
    Network,
    Uninitialized,
    colour,
    library,
)
from pipeline.encoders.libraries.timm import check_model, features_of, is_channels_last
from pipeline.encoders.libraries.transformers.adapter import without_prior
from pipeline.encoders.libraries.transformers.building import essentials, settings_of
from pipeline.encoders.tokens import TOKENIZER, Splitter, as_tensor, read_tokenizer, special_token
from pipeline.system.tensors import Tensors

SETTINGS, VISUAL = "open_clip_config.json", "visual."
RENAMED = {"proj": "hf_proj_type", "pooler_type": "hf_pooler_type"}  # since its first releases
CONTEXT = 77  # tokens, where the settings give no length


class OpenClip(Adapter):
    weight_files = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", WEIGHTS)

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        return checkpoint.has(SETTINGS)

    @staticmethod
    def describe(checkpoint: Checkpoint, size: int | None) -> Description:
        given = checkpoint.json(SETTINGS)
        config = {"model": given["model_cfg"]}
        if name := config["model"]["text_cfg"].get("hf_model_name"):
            config["text_model"] = essentials(
                Checkpoint(name, f"hf_model_name in {SETTINGS}").json(CONFIG)
            )
        with library("open_clip") as open_clip:
            pixels = vars(open_clip.transform.PreprocessCfg()) | given.get("preprocess_cfg", {})
        own = config["model"]["vision_cfg"].get("image_size", 224)
        size = size or (own if isinstance(own, int) else own[0])
        statistics = colour(pixels["mean"]), colour(pixels["std"])
        return Description("open_clip", config, size, pixels["interpolation"], *statistics)

    def read(self, checkpoint: Checkpoint) -> None:
        tensors = checkpoint.tensors(*self.weight_files)
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
        self.vision = {name: t for name, t in tensors.items() if name.startswith(VISUAL)}
        text = {name: t for name, t in tensors.items() if name not in self.vision}
        reading = self.config["model"]["text_cfg"]
        if reading.get("tokenizer_mode") or reading.get("tokenizer_type"):
            without_prior(checkpoint, "a kind of tokenizer that cannot be kept")
            return
        if name := reading.get("hf_tokenizer_name"):
            source = checkpoint
            tokenizer = read_tokenizer(source) or read_tokenizer(
                source := Checkpoint(name, f"hf_tokenizer_name in {SETTINGS}")
            )
            if tokenizer is None:
                without_prior(checkpoint, "no tokenizer")
                return
            marks = {kind: special_token(source, tokenizer, kind) for kind in ("pad", "sep")}
            self.config = self.config | marks
            words = (self.config.get("text_model") or reading).get("vocab_size", 1 << 30)
            text[TOKENIZER] = as_tensor(tokenizer, reading.get("context_length", CONTEXT), words)
        self.text = text
        self.text_tower()  # refuses tensors that do not fit

    def image_tower(self) -> Network:
        visual = self._model(self.vision, visual=True).visual
        if hasattr(visual, "trunk"):
            return Network(visual, lambda x: features_of(visual.trunk, x))
        if hasattr(visual, "attnpool"):
            visual.attnpool = nn.Identity()
            return Network(visual, lambda x: Features.of_maps(visual(x).permute(0, 2, 3, 1)))
        return Network(
            visual, lambda x: Features.of_tokens(visual.transformer(visual._embeds(x)), 1)
        )

    def image_head(self) -> Network:
        visual = self._model(self.vision, visual=True).visual

        def of_timm(x: Features) -> Tensor:
            if len(x.prefix[0]) or not getattr(visual.trunk, "default_cfg", {}).get("pool_size"):
                given = x.tokens()
            else:
                given = x.maps if is_channels_last(visual.trunk) else x.maps.permute(0, 3, 1, 2)
            return visual.head(visual.trunk.forward_head(given))

        def of_resnet(x: Features) -> Tensor:
            pool = visual.attnpool
            if x.maps.shape[1] == 1:  # attention to one location gives that location's value
                return pool.c_proj(pool.v_proj(x.maps[:, 0, 0]))
            return pool(x.maps.permute(0, 3, 1, 2))

        def of_transformer(x: Features) -> Tensor:
            pooled = visual._pool(x.tokens())[0]
            return pooled if visual.proj is None else pooled @ visual.proj

        kinds = {"trunk": of_timm, "attnpool": of_resnet, "transformer": of_transformer}
        return Network(visual, next(run for part, run in kinds.items() if hasattr(visual, part)))

    def text_tower(self) -> tuple[Network, Callable[[str], list[int]]]:
        model, reading = self._model(self.text, visual=False), self.config["model"]["text_cfg"]
        model.visual, length = None, reading.get("context_length", CONTEXT)
        network, options = Network(model, model.encode_text), reading.get("tokenizer_kwargs") or {}
        with library("open_clip") as open_clip:
            if TOKENIZER not in self.text:
                own = open_clip.SimpleTokenizer(
                    context_length=length, clean=options.get("clean", "lower")
                )
                return network, lambda text: own(text)[0].tolist()
            clean = open_clip.tokenizer.get_clean_fn(options.get("clean", "whitespace"))
        split, pad = Splitter(self.text[TOKENIZER]), self.config["pad"] or 0
        dropped = self.config["sep"] if options.get("strip_sep_token") else None

        def ids_of(text: str) -> list[int]:
            ids = [pad if token == dropped else token for token in split([clean(text)])[0]] or [pad]
            # transformers' towers mask their padding, so it would only take time.
            return ids if "text_model" in self.config else ids + [pad] * (length - len(ids))

        return network, ids_of

    def _model(self, tensors: Tensors, visual: bool) -> Any:
        """Only one tower gets its weights. open_clip takes its settings from a folder alone."""
        settings: Config = copy.deepcopy(self.config["model"])
        seeing, reading = settings["vision_cfg"], settings["text_cfg"]
        if seeing.get("timm_model_name"):
            with library("timm") as timm:
                check_model(timm, seeing["timm_model_name"], seeing.get("timm_model_kwargs") or {})
        resized = self.size if self.size != seeing.get("image_size", 224) else None
        with library("open_clip") as open_clip, TemporaryDirectory() as folder:
            if reading.get("hf_model_name"):
                overrides = reading.pop("hf_model_config", None) or {}
                settings_of(self.config["text_model"] | overrides).save_pretrained(folder)
                reading["hf_model_name"] = folder
                for old in RENAMED.keys() & reading.keys():
                    reading[RENAMED[old]] = reading.pop(old)
            known = {key: value for key, value in settings.items() if key != "audio_cfg"}
            Path(folder, SETTINGS).write_text(json.dumps({"model_cfg": known}))
            with Uninitialized():
                model = open_clip.create_model(
                    f"local-dir:{folder}", load_weights=False, pretrained_text=False
                )
            if tensors:
                _load(open_clip, model, tensors, visual)
            if resized and visual:
                _resize(model, resized)
        return model


def _load(open_clip: Any, model: nn.Module, tensors: Tensors, visual: bool) -> None:
    tensors = {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}
    if "positional_embedding" in tensors and hasattr(model, "text"):
        tensors = open_clip.model.convert_to_custom_text_state_dict(tensors)
    tensors = {name: t for name, t in tensors.items() if not name.startswith("logit_")}
    missing, spare = model.load_state_dict(tensors, strict=False, assign=True)
    if visual and spare:  # the settings describe another network, as open_clip too would say
        raise ValueError(f"its settings have no place for the tensor {spare[0]}")
    # Some releases of open_clip build a text model's pooler where it is not used.
    needed = (name for name in missing if not name.startswith("logit_") and ".pooler." not in name)
    if lacking := [name for name in needed if name.startswith(VISUAL) == visual]:
        raise ValueError(f"it lacks the tensor {lacking[0]}")


@torch.no_grad()
def _resize(model: Any, size: int) -> None:
    visual = model.visual
    if hasattr(visual, "set_input_size"):
        return visual.set_input_size(size)
    with library("open_clip") as open_clip:
        state = {"visual.positional_embedding": visual.positional_embedding}
        visual.grid_size = (size // visual.patch_size[0],) * 2
        open_clip.model.resize_pos_embed(state, model)
    visual.positional_embedding = nn.Parameter(state["visual.positional_embedding"])
    return None
