"""Tiny random checkpoints, as transformers, timm and open_clip save them.

Each maker writes to a folder and returns it. Keywords change the (vision) model's settings.
Pictures are 32 px in patches of 8, and every model has 32 channels.
"""

import json
import string

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from pipeline.encoders.interface import library

SIZE, PATCH, CHANNELS = 32, 8, 32
MEAN, SPREAD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
WORDS = (
    "a photo of what which where how many is are there the color colour shape left right yes no "
    "red green blue yellow circle square triangle"
)
LETTERS = string.ascii_lowercase + string.digits
PIECES = [*WORDS.split(), *LETTERS, *"?.,'-", *(f"##{letter}" for letter in LETTERS)]
TOKENS = list(dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *PIECES]))
PAD, CLS, SEP = 0, 2, 3
LAYERS = {"hidden_size": CHANNELS, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = LAYERS | {"intermediate_size": 48, "image_size": SIZE, "patch_size": PATCH}
TEXT = LAYERS | {
    "intermediate_size": 48,
    "vocab_size": len(TOKENS),
    "max_position_embeddings": 32,
    "pad_token_id": PAD,
    "bos_token_id": CLS,
    "eos_token_id": SEP,
}


def tokenizer(template="[CLS] $A [SEP]"):
    made = Tokenizer(models.WordPiece({t: n for n, t in enumerate(TOKENS)}, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    marks = [("[CLS]", CLS), ("[SEP]", SEP)]
    made.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    return made


def make_siglip(folder, seed=0, **vision):
    _save(folder, "Siglip", "Model", seed, text_config=TEXT, vision_config=VISION | vision)
    return _with_processor(_with_tokenizer(folder, "$A [SEP]"), "Siglip")


def make_clip(folder, seed=0, **vision):
    settings = {"text_config": TEXT, "vision_config": VISION | vision, "projection_dim": 24}
    _save(folder, "CLIP", "Model", seed, **settings)
    return _with_processor(_with_tokenizer(folder), "CLIP", cropped=True)


def make_dinov2(folder, seed=0, **vision):
    """With `num_register_tokens`, the kind that has registers."""
    name = "Dinov2WithRegisters" if "num_register_tokens" in vision else "Dinov2"
    _save(folder, name, "Model", seed, **LAYERS | {"image_size": 48, "patch_size": PATCH} | vision)
    return _with_processor(folder, "Bit", cropped=True)


def make_blip(folder, seed=0, **vision):
    text = TEXT | {"vocab_size": len(TOKENS) + 2, "bos_token_id": len(TOKENS), "sep_token_id": SEP}
    settings = {"text_config": text | {"num_attention_heads": 2}, "vision_config": VISION | vision}
    _save(folder, "Blip", "ForQuestionAnswering", seed, **settings)
    return _with_processor(_with_tokenizer(folder), "Blip")


def make_sentence_encoder(folder, seed=0, kind="Bert", **settings):
    """`kind` starts the names of transformers' classes, as MPNet does."""
    _save(folder, kind, "Model", seed, **TEXT | settings)
    return _with_tokenizer(folder)


def make_vision_model(folder, name, head="Model", processor="ViT", **settings):
    """Any other of transformers' architectures. `name` starts its classes' names."""
    _save(folder, name, head, 0, **settings)
    return _with_processor(folder, processor)


def make_timm(folder, architecture="test_vit", size=SIZE, **arguments):
    with library("timm") as timm:
        torch.manual_seed(0)
        if timm.models.get_pretrained_cfg(architecture).fixed_input_size:
            arguments["img_size"] = size
        model = randomized(timm.create_model(architecture, num_classes=5, **arguments))
        bands = arguments.get("in_chans", 3)
        statistics = {"mean": MEAN[:bands], "std": SPREAD[:bands], "interpolation": "bilinear"}
        model.pretrained_cfg |= statistics | {"input_size": (bands, size, size)}
        timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return folder


OWN_TEXT = {"context_length": 16, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 1}
OWN_VIT = {"image_size": SIZE, "patch_size": PATCH, "width": CHANNELS, "head_width": 8, "layers": 2}


def make_open_clip(folder, vision=OWN_VIT, text=OWN_TEXT, **settings):
    folder.mkdir(exist_ok=True)
    model = {"embed_dim": 24, "vision_cfg": vision, "text_cfg": text} | settings
    config = {"model_cfg": model, "preprocess_cfg": {"mean": MEAN, "std": SPREAD}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    with library("open_clip") as open_clip:
        torch.manual_seed(0)
        made = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False)
        save_file(randomized(made).state_dict(), folder / "open_clip_model.safetensors")
    return _with_tokenizer(folder) if "hf_tokenizer_name" in text else folder


def make_biomedclip(folder):
    """Its layout: timm's ViT, and a BERT whose settings lie in another repository."""
    bert = str(make_sentence_encoder(folder.with_name(f"{folder.name}-bert")))
    vision = {"timm_model_name": "test_vit", "timm_model_pretrained": False, "timm_pool": ""}
    vision |= {"timm_proj": "linear", "image_size": 160}
    text = {"hf_model_name": bert, "hf_tokenizer_name": bert, "context_length": 32}
    text |= {"hf_proj_type": "mlp", "hf_pooler_type": "cls_last_hidden_state_pooler"}
    return make_open_clip(folder, vision, text)


MAKERS = {"siglip": make_siglip, "clip": make_clip, "dinov2": make_dinov2, "blip-vqa": make_blip}


def _save(folder, name, head, seed, **settings):
    with library("transformers") as transformers, torch.no_grad():
        torch.manual_seed(seed)
        config = getattr(transformers, f"{name}Config")(**settings)
        model = getattr(transformers, name + head)(config)
        randomized(model).save_pretrained(folder)


@torch.no_grad()
def randomized(model):
    """As they start, biases are 0 and norms 1, which would hide one that is mislaid."""
    for key, value in model.named_parameters():
        if value.ndim > 1:
            value.normal_(0, value[0].numel() ** -0.5)
        else:
            value.normal_(0 if key.endswith("bias") else 1, 0.1)
    for key, value in model.named_buffers():
        if key.endswith(("running_mean", "running_var")):
            value.add_(0.2 * torch.rand_like(value))
    return model.eval()


def _with_tokenizer(folder, *template):
    tokenizer(*template).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _with_processor(folder, name, cropped=False):
    square = {"height": SIZE, "width": SIZE}
    settings = {"image_processor_type": f"{name}ImageProcessor", "resample": 3, "size": square}
    if cropped:
        settings |= {"size": {"shortest_edge": 40}, "do_center_crop": True, "crop_size": square}
    settings |= {"image_mean": MEAN, "image_std": SPREAD}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder
