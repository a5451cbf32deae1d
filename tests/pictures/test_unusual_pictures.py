import io
from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from pipeline.encoders.spec import Extraction
from pipeline.pictures import images
from pipeline.pictures.depth import range_for, span_of
from pipeline.pictures.images import BadImageError, picture_of, pixels_of
from tests.pictures.test_images import GREY, saved
from tests.support.project import picture

CASES = Path(__file__).parent / "cases"
SPEC = Extraction(backbone="", weights="", size=32)


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows_also_for_deep_and_large_pictures(orientation, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(Image.fromarray(GREY), "PNG", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    deep, tag = GREY.astype(np.uint16) * 257, (0x0112, "H", 1, orientation)
    for given_as in (
        content,
        Image.open(io.BytesIO(content)),
        saved(Image.fromarray(deep), "PNG", exif=exif),
        tiff(deep, extratags=[tag]),
        tiff(GREY, extratags=[tag]),
    ):
        assert np.array_equal(picture_of(picture_of(given_as)), expected)
    exact = pixels_of(content, SPEC)
    monkeypatch.setattr(images, "LARGE_PIXELS", 0)
    assert np.abs(pixels_of(content, SPEC) - exact.astype(int)).max() <= 1


@pytest.mark.parametrize("file", sorted(CASES.glob("tile/*")), ids=lambda file: file.name)
def test_sound_files_with_odd_parts_show_what_a_viewer_shows(file):
    """Odd EXIF blocks, AVIF, and a fourth band that is infrared whatever its label."""
    for given_as in (file.read_bytes(), Image.open(file)):
        shown = np.asarray(picture_of(given_as), int)
        assert shown.shape == (32, 48, 3)
        assert np.abs(shown[[1, 16], [1, 24]] - [(200, 40, 40), (30, 90, 50)]).max() <= 2


def test_a_colour_profile_is_followed_and_a_broken_one_is_not():
    linear = CASES / "linear.png"
    for given_as in (linear.read_bytes(), Image.open(linear)):
        assert tuple(pixels_of(given_as, SPEC)[16, 16]) == (79, 133, 96)
    plain = np.asarray(Image.open(linear))
    old = Extraction(backbone="", weights="", size=32, pixel_rules=1)
    assert np.array_equal(picture_of(linear.read_bytes(), old), plain)
    assert np.array_equal(picture_of(saved(Image.fromarray(plain), "PNG", icc_profile=b"?")), plain)


@pytest.mark.parametrize("bands", [2, 3, 4, 13])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), (">u2", 65535), ("i2", 4095), ("f4", 1)])
def test_any_number_of_bands_gives_the_first_three(bands, planes, dtype, top):
    stack = np.stack([np.roll(GREY, band, 0) for band in range(bands)], -1)
    values = (stack * (top / 255) + 0.5 * (top > 1)).astype(dtype)
    values = values if planes == "contig" else values.transpose(2, 0, 1)
    content = tiff(values, photometric="minisblack", planarconfig=planes, compression="lzw")
    assert np.array_equal(picture_of(content), stack[..., [0, 1, 2] if bands > 2 else [0, 0, 0]])


@pytest.mark.parametrize("top", [255, 65535])
def test_true_alpha_is_laid_on_white_at_any_depth(top):
    values = np.dstack([GREY, GREY, GREY, (GREY % 2) * 255]).astype(np.min_scalar_type(top))
    values *= top // 255
    grey, expected = np.ascontiguousarray(values[..., 2:]), np.where(GREY % 2, GREY, 255)
    for content in (tiff(values, photometric="rgb"), *map(imagecodecs.png_encode, (values, grey))):
        assert np.array_equal(np.asarray(picture_of(bytes(content)))[..., 1], expected)


@pytest.mark.parametrize(("level", "hot"), [(2000, (4095, 4096, 65535)), (0.5, (1, 1.001, 1e9))])
def test_a_hot_pixel_changes_no_other(level, hot):
    for value in hot:
        values = np.full((32, 48), level, np.uint16 if level > 1 else np.float32)
        values[0, 0] = value
        assert 125 <= picture_of(tiff(values)).getpixel((9, 9))[0] <= 128


@given(
    low=st.sampled_from([-1024, 0, 30000]),
    width=st.sampled_from([0.01, 400, 2500]),
    padding=st.sampled_from([-32768, -2500, -3.4e38, 65535, np.nan, np.inf]),
    rows=st.integers(1, 36),
)
def test_the_range_keeps_the_contrast_whatever_the_padding(low, width, padding, rows):
    values = low + width * np.random.default_rng(0).random((40, 40))
    values[:rows] = padding
    black, white = range_for([span_of(values)])
    assert black <= low + 0.05 * width
    assert low + 0.95 * width <= white <= black + 2 * width


def test_one_odd_picture_does_not_choose_the_range():
    assert range_for([(100, 3000)] * 99 + [(0, 60000), None]) == (0, 4095)


SAMPLES = [
    saved(picture(0), "JPEG"),
    saved(picture(0), "AVIF"),
    saved(Image.fromarray(GREY.astype(np.uint16)), "PNG"),
    tiff(np.dstack([GREY] * 5).astype("f4"), photometric="minisblack", planarconfig="contig"),
]


@given(st.integers(0, 3), st.integers(0, 300), st.integers(0, 255), st.booleans())
def test_damage_gives_pixels_or_a_reason(sample, at, byte, cut):
    content = SAMPLES[sample]
    damaged = content[:at] + bytes([byte]) + (b"" if cut else content[at + 1 :])
    images.traits_of(damaged)
    with suppress(BadImageError):
        assert pixels_of(damaged, SPEC).shape == (32, 32, 3)
