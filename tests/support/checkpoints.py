"""Tiny random checkpoints of each family, as transformers saves them.

Each maker writes to a folder and returns it. Keywords change the (vision) model's settings.
Pictures are 32 px in patches of 8, and every model has 32 channels.
"""

import json
import string

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from pipeline.encoders.pretrained.source import quiet_transformers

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


MAKERS = {"siglip": make_siglip, "clip": make_clip, "dinov2": make_dinov2, "blip-vqa": make_blip}


def _save(folder, name, head, seed, **settings):
    transformers = quiet_transformers()
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        config = getattr(transformers, f"{name}Config")(**settings)
        model = getattr(transformers, name + head)(config)
        # As they start, biases are 0 and norms 1, which would hide one that is mislaid.
        for key, value in model.named_parameters():
            if value.ndim > 1:
                value.normal_(0, value[0].numel() ** -0.5)
            else:
                value.normal_(0 if key.endswith("bias") else 1, 0.1)
    model.save_pretrained(folder)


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
