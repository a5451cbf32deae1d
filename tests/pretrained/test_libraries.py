"""Each adapter against its library's own output, on tiny random checkpoints."""

from concurrent.futures import ThreadPoolExecutor

import open_clip
import pytest
import timm
import torch
import transformers
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from pipeline.encoders.encoder import Encoder
from pipeline.encoders.interface import Features
from pipeline.encoders.pretrained import Pretrained, adapter_of
from pipeline.encoders.tokens import by_length
from tests.pretrained.support import (
    CPU,
    EXACT,
    TEXTS,
    features,
    normalized,
    original,
    pictures,
    read,
)
from tests.support import checkpoints as tiny
from tests.support.project import relative_error

STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
SWIN = {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
# The start of the classes' names: the rest of the model's, settings, the grid's side, extra rows.
TRANSFORMERS = {
    "ViT": ("ForImageClassification", tiny.VISION, 4, 1),
    "DeiT": ("Model", tiny.VISION, 4, 2),
    "Beit": ("Model", tiny.VISION | {"use_relative_position_bias": True}, 4, 1),
    "Dinov2WithRegisters": ("Model", tiny.VISION | {"num_register_tokens": 8}, 4, 9),
    "DINOv3ViT": ("Model", tiny.VISION | {"num_register_tokens": 4, "use_gated_mlp": True}, 4, 5),
    "Swin": ("ForImageClassification", SWIN, 4, 0),
    "ConvNext": ("Model", STAGES | {"num_stages": 2}, 4, 0),
    "ResNet": ("ForImageClassification", STAGES | {"embedding_size": 8}, 4, 0),
}
TIMM = {
    "test_vit": {"patch_size": 8, "reg_tokens": 2},
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "swin_tiny_patch4_window7_224": {
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [1, 2],
        "window_size": 4,
    },
    "eva02_tiny_patch14_224": {"patch_size": 8, "depth": 1, "embed_dim": 48},
}
TIMM_TOWER = {
    "timm_model_name": "test_vit3",
    "timm_pool": "map",
    "timm_proj": "none",
    "image_size": 160,
}
SIGLIP_TEXT = tiny.OWN_TEXT | {"hf_tokenizer_name": "own", "vocab_size": len(tiny.TOKENS)}
SIGLIP_TEXT |= {
    "no_causal_mask": True,
    "pool_type": "last",
    "tokenizer_kwargs": {"clean": "canonicalize"},
}
OPEN_CLIP = {
    "vit": tiny.make_open_clip,
    "resnet": lambda f: tiny.make_open_clip(f, {"layers": [1] * 4, "width": 8, "image_size": 64}),
    "convnext": lambda f: tiny.make_open_clip(
        f, {"timm_model_name": "test_convnext", "timm_pool": "", "image_size": 64}
    ),
    "siglip": lambda f: tiny.make_open_clip(
        f, TIMM_TOWER, SIGLIP_TEXT, embed_dim=96, custom_text=True
    ),
    "biomedclip": tiny.make_biomedclip,
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def as_rows(states, extra):
    """The map row by row, any registers, and the class token."""
    if states.ndim == 4:
        return states.flatten(2).mT
    return torch.cat([states[:, extra:], states[:, 1:extra], states[:, : min(extra, 1)]], 1)


def check_features(spec, vision, expected):
    """In each precision. float16 keeps large matrices, so float32 is within its rounding."""
    pixels = pictures(spec.size)
    assert (spec.mean, spec.spread) == (tiny.MEAN, tiny.SPREAD)
    assert expected.shape[1:] == (spec.locations, spec.channels)
    halved = any(tensor.dtype == torch.float16 for tensor in vision.values())
    assert relative_error(features(spec, vision, pixels), expected) < (1e-3 if halved else 1e-5)
    for precision, most in (("bf16", 0.03), ("int8", 0.06)):
        assert relative_error(features(spec, vision, pixels, precision), expected) < most


def vectors(spec, vision, text):
    """Of the pictures, from their stored features, and of the texts."""
    adapter = adapter_of(spec, vision, text)
    stored = Features.of_rows(features(spec, vision, pictures(spec.size)), spec.grid)
    (head, run), ((tower, read_ids), ids_of) = adapter.image_head(), adapter.text_tower()
    head.eval(), tower.eval()
    return run(stored), by_length([ids_of(one) for one in TEXTS], read_ids, CPU)


@pytest.mark.parametrize("size", [None, 52])
@pytest.mark.parametrize("family", tiny.MAKERS)
def test_the_named_backbones_at_any_size(folders, family, size):
    spec, vision, text = read(folders[family], size)
    side, model = (size or tiny.SIZE) // tiny.PATCH, original(folders[family])
    assert (spec.backbone, spec.grid, spec.resampling) == (family, (side, side), "bicubic")
    assert spec.extra == (family != "siglip") and bool(text) == (family != "dinov2")
    x = normalized(pictures(spec.size))
    states = model.vision_model(x, interpolate_pos_encoding=True) if text else model(x)
    check_features(spec, vision, as_rows(states[0], spec.extra))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(tmp_path, name):
    head, settings, side, extra = TRANSFORMERS[name]
    spec, vision, text = read(tiny.make_vision_model(tmp_path, name, head, **settings))
    assert (spec.grid, spec.extra, text) == ((side, side), extra, {})
    states = original(tmp_path).base_model if head != "Model" else original(tmp_path)
    check_features(spec, vision, as_rows(states(normalized(pictures()))[0], extra))


def test_a_masked_autoencoder_sees_every_patch_in_order(tmp_path):
    spec, vision, _ = read(tiny.make_vision_model(tmp_path, "ViTMAE", **tiny.VISION))
    model = transformers.AutoModel.from_pretrained(tmp_path, mask_ratio=0.0)
    shuffled = model(normalized(pictures()))
    order = torch.cat([shuffled.ids_restore + 1, torch.zeros(3, 1, dtype=torch.long)], 1)
    check_features(spec, vision, shuffled[0].take_along_dim(order[..., None], 1))


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_transformers_vectors_for_pictures_and_texts(folders, family):
    (seen, said), model = vectors(*read(folders[family])), original(folders[family])
    assert_close(seen, model.get_image_features(normalized(pictures())).pooler_output, **EXACT)
    split = tiny.tokenizer("$A [SEP]") if family == "siglip" else tiny.tokenizer()
    split.enable_padding(length=32)
    ids = torch.tensor([split.encode(text).ids for text in TEXTS])
    assert_close(said, model.get_text_features(ids).pooler_output, **EXACT)


def test_siglip_2_for_any_resolution(tmp_path):
    seeing = {key: value for key, value in tiny.VISION.items() if key != "image_size"}
    settings = {"text_config": tiny.TEXT, "vision_config": seeing | {"num_patches": 16}}
    tiny._with_tokenizer(tiny.make_vision_model(tmp_path, "Siglip2", **settings))
    statistics = {"image_mean": tiny.MEAN, "image_std": tiny.SPREAD}
    processor = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16, **statistics)
    processor.save_pretrained(tmp_path)
    given = processor(list(pictures().numpy()), return_tensors="pt")
    expected, found = original(tmp_path).get_image_features(**given), read(tmp_path)
    check_features(*found[:2], expected.last_hidden_state)
    assert_close(vectors(*found)[0], expected.pooler_output, **EXACT)


@pytest.mark.parametrize("name", TIMM)
def test_timm(tmp_path, name):
    spec, vision, text = read(tiny.make_timm(tmp_path, name, 64, **TIMM[name]))
    assert (spec.backbone, spec.size, spec.resampling, text) == (name, 64, "bilinear", {})
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    states = model.forward_features(normalized(pictures(64)))
    states = states.permute(0, 3, 1, 2) if "swin" in name else states
    check_features(spec, vision, as_rows(states, getattr(model, "num_prefix_tokens", 0)))


def test_timm_where_only_class_tokens_are_returned(tmp_path):
    small = {"base_dims": [8] * 3, "depth": [1] * 3, "heads": [1, 2, 4]}
    spec, vision, _ = read(tiny.make_timm(tmp_path, "pit_ti_224", 80, **small))
    model, seen = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval(), []
    model.transformers.register_forward_hook(lambda _, given, result: seen.append(result[0]))
    token = model.forward_features(normalized(pictures(80)))
    check_features(spec, vision, torch.cat([as_rows(seen[0], 0), token], 1))


def test_timm_as_transformers_saves_it(tmp_path):
    own = read(tiny.make_timm(tmp_path / "own"))
    transformers.AutoModel.from_pretrained(tmp_path / "own").save_pretrained(tmp_path / "wrapped")
    check_features(*read(tmp_path / "wrapped")[:2], features(*own[:2], pictures()))


def test_a_tower_whose_class_wraps_it_once_more(tmp_path):
    settings = {"text_config": tiny.TEXT, "vision_config": tiny.VISION, "projection_dim": 32}
    spec, vision, _ = read(tiny.make_vision_model(tmp_path, "OwlViT", **settings))
    check_features(
        spec, vision, as_rows(original(tmp_path).vision_model(normalized(pictures()))[0], 1)
    )


def test_tokens_that_are_no_map_are_refused():
    with pytest.raises(ValueError, match="8 tokens are no map"):
        Features.of_tokens(torch.zeros(1, 8, 4), None)


def test_timm_at_another_size_and_with_one_band(tmp_path):
    spec, vision, _ = read(tiny.make_timm(tmp_path, in_chans=1), 48)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=48).eval()
    pixels = pictures(48)[..., :1].repeat(1, 1, 1, 3)
    expected = as_rows(model.forward_features(normalized(pixels)[:, :1]), 1)
    assert_close(features(spec, vision, pixels), expected, **EXACT)


@pytest.mark.parametrize("name", OPEN_CLIP)
def test_open_clip(tmp_path, name):
    folder = OPEN_CLIP[name](tmp_path / "net")
    found, address = read(folder), f"local-dir:{folder}"
    model, split = open_clip.create_model(address).eval(), open_clip.get_tokenizer(address)
    expected = (
        model.encode_image(normalized(pictures(found[0].size))),
        model.encode_text(split(TEXTS)),
    )
    if name == "biomedclip":  # its text model's settings must have been kept
        (tmp_path / "net-bert").rename(tmp_path / "gone")
    for ours, theirs in zip(vectors(*found), expected, strict=True):
        assert relative_error(ours, theirs) < 1e-3  # large matrices are kept in float16
    check_features(*found[:2], features(*found[:2], pictures(found[0].size)))


def test_open_clip_at_another_size(tmp_path):
    found = read(tiny.make_open_clip(tmp_path), 48)
    model = open_clip.create_model(f"local-dir:{tmp_path}", force_image_size=48).eval()
    assert_close(vectors(*found)[0], model.encode_image(normalized(pictures(48))), **EXACT)


@pytest.mark.parametrize("make", [tiny.make_dinov2, lambda f: tiny.make_timm(f, "test_resnet")])
def test_the_cost_is_what_torch_counts(tmp_path, make):
    described = Pretrained(str(make(tmp_path)))
    module, run = adapter_of(*described.read()).image_tower()
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        module.eval().requires_grad_(False)
        run(normalized(pictures(count=1)))
    assert (described.flop, described.download_bytes) == (counter.get_total_flops(), 0)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_threads_share_an_encoder_and_a_picture_does_not_depend_on_its_batch(folders, precision):
    spec, vision, _ = read(folders["siglip"])
    spec, pixels = spec.__replace__(precision=precision), pictures(count=16).numpy()
    encoder = Encoder(spec, vision, CPU)
    with ThreadPoolExecutor(4) as pool:
        apart = torch.cat(list(pool.map(encoder, pixels[:, None])))
    assert relative_error(apart, encoder(pixels)) < (1e-5 if precision == "fp32" else 0.01)


def test_building_leaves_the_callers_random_numbers_alone(folders):
    before = torch.get_rng_state()
    features(*read(folders["clip"])[:2], pictures())
    assert torch.equal(before, torch.get_rng_state())
