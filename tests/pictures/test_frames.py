"""Files with several pictures in them, and sound files of the rarer kinds."""

import io
import json
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from msgspec import structs
from PIL import Image, PngImagePlugin

from pipeline import FeatureStore
from pipeline.encoders.spec import mismatch
from pipeline.pictures import images
from pipeline.pictures import tiff as tiffs
from pipeline.pictures.images import BadImageError, picture_of, traits_of
from tests.pictures.test_images import GREY, saved
from tests.pictures.test_unusual_pictures import SPEC, tiff
from tests.support.project import TINY, invoke, ok, picture

CASES = Path(__file__).parent / "cases"
RGB, OTHER = np.asarray(picture(0, size=(64, 48))), np.asarray(picture(1, size=(64, 48)))
PLANES = RGB.transpose(2, 0, 1)
RULES_2 = structs.replace(SPEC, pixel_rules=2)


def pages(*written, **options):
    with tifffile.TiffWriter(file := io.BytesIO(), **options) as writer:
        for values, more in written:
            writer.write(values, **{"metadata": None} | more)
    return file.getvalue()


def frames(format, **options):
    first, second = map(Image.fromarray, (RGB, OTHER))
    return saved(first, format, save_all=True, append_images=[second], **options)


SEVERAL = {
    **{format: frames(format) for format in ("GIF", "PNG", "WEBP", "AVIF", "TIFF")},
    "deep animation": bytes(imagecodecs.apng_encode(np.stack([RGB, OTHER]).astype("u2"))),
    "stack": tiff(PLANES, photometric="minisblack"),
    "slices": tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}),
    "one directory": tiff(PLANES, imagej=True, truncate=True, metadata={"axes": "TYX"}),
    "channels of slices": tiff(np.stack([PLANES] * 2), ome=True, metadata={"axes": "ZCYX"}),
    "volume": tiff(PLANES, volumetric=True, tile=(3, 16, 16), photometric="minisblack"),
    "pages of two sizes": pages((RGB, {}), (OTHER[:40], {})),
    "ppm": saved(Image.fromarray(RGB), "PPM") * 2,
    "heic": (CASES / "heic/burst.heic").read_bytes(),
}


@pytest.mark.parametrize("kind", SEVERAL)
def test_several_frames_are_never_cut_to_the_first(kind):
    with pytest.raises(BadImageError, match="several frames"):
        picture_of(SEVERAL[kind])


def test_an_opened_animation_is_refused_with_advice_that_works():
    opened = Image.open(io.BytesIO(SEVERAL["PNG"]))
    with pytest.raises(BadImageError, match=r"\.copy\(\)"):
        picture_of(opened)
    assert np.array_equal(picture_of(opened.copy()), RGB)


def test_thumbnails_pyramids_masks_and_labels_leave_one_picture(monkeypatch):
    small, reduced = RGB[::2, ::2], {"subfiletype": 1}
    aperio = {"description": "Aperio Image Library", "tile": (16, 16)}
    label = {"description": "Aperio Image Library\nlabel 30x30"} | reduced
    pyramid = pages((RGB, {"subifds": 1}), (small, reduced), ome=True)
    for content in (
        pages((RGB, {}), (OTHER[:9, :9], reduced)),
        pages((small, reduced), (RGB, {})),
        pages((RGB, {}), (small, {}), (RGB[::4, ::4], {})),
        pages((RGB, {}), (RGB[..., 0] > 9, {"subfiletype": 4, "photometric": "mask"})),
        pages((RGB, aperio), (small, {}), (OTHER[:30, :30], label)),
        pyramid,
    ):
        assert np.array_equal(picture_of(content), RGB)
    assert picture_of(frames("MPO")) == picture_of(saved(Image.fromarray(RGB), "JPEG"))
    monkeypatch.setattr(tiffs, "MAX_PIXELS", 1000)
    assert np.array_equal(picture_of(pyramid), small)


def test_channels_on_pages_are_colours():
    for file in (CASES / "tiff-channels-as-pages").iterdir():
        assert picture_of(file.read_bytes()).getpixel((9, 9)) == (30, 160, 220)
    channels = {"imagej": True, "metadata": {"axes": "CYX"}}
    assert np.array_equal(picture_of(tiff(PLANES[:2], **channels)), RGB * [1, 1, 0])
    deep = tiff(np.stack([*PLANES, PLANES[0]]).astype("u2") * 257, **channels)
    assert np.array_equal(picture_of(deep, structs.replace(SPEC, range=(0, 65535))), RGB)
    Path("images").mkdir()
    Path("images/four.tif").write_bytes(deep)
    said = invoke("extract", "--images", "images", *TINY).stderr
    assert "first three channels are used of four.tif" in said


def test_released_rules_keep_the_first_frame_and_say_so(capsys):
    images._warn_of_first_frames.cache_clear()
    channels = (CASES / "tiff-channels-as-pages/imagej.tif").read_bytes()
    assert picture_of(channels, RULES_2).getpixel((9, 9)) == (30, 30, 30)
    assert "only the first frame" in capsys.readouterr().err
    assert np.array_equal(picture_of(SEVERAL["PNG"], RULES_2), RGB)
    for name, differs in {"image-large-png-profile": False, "tiff-channels-as-pages": True}.items():
        ok("extract", "--images", CASES / name, "--features", name, *TINY)
        new = FeatureStore(name).identity
        old = structs.replace(new, pixel_rules=2, needs_rules_3=False)
        assert ("--like RUN" in mismatch(old, new)) == differs


@pytest.mark.parametrize("compression", ["jpeg2000", "webp", "lerc", "jpegxl", "png", "zstd"])
def test_a_tiff_of_any_compression_and_colour_space(compression):
    lossless = {"compressionargs": {"lossless": True}} if compression in ("webp", "jpegxl") else {}
    options = {"compression": compression, **lossless}
    for spec in (SPEC, RULES_2):
        assert np.array_equal(picture_of(tiff(RGB, **options), spec), RGB)
    if compression in ("lerc", "png"):
        colours = np.stack([np.arange(256), np.arange(256)[::-1], np.zeros(256, int)])
        inks = {"data": np.dstack([RGB, OTHER[..., 0]]), "photometric": "separated"}
        for kind in (
            {"data": GREY, "photometric": "miniswhite"},
            {"data": GREY, "photometric": "palette", "colormap": colours.astype("u2") * 257},
            inks,
        ):
            values = kind.pop("data")
            assert picture_of(tiff(values, **kind, **options)) == picture_of(tiff(values, **kind))


def test_the_rarer_kinds_of_colour_in_a_tiff():
    ycbcr = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    content = tiff(ycbcr, photometric="ycbcr", subsampling=(1, 1), compression="jpeg2000")
    assert np.abs(np.int16(picture_of(content)) - RGB).max() <= 3  # the two conversions round
    shades = np.stack([np.arange(65536, dtype="u2")] * 3)
    content = tiff(GREY.astype("u2") * 257, photometric="palette", colormap=shades)
    assert np.array_equal(np.asarray(picture_of(content))[..., 1], GREY)
    twelve = tiff(np.full((16, 16, 3), (480, 1440, 800), "u2"), compression="jpeg")
    shown = picture_of(twelve, structs.replace(SPEC, range=(0, 4080)))
    assert shown.getpixel((9, 9)) == (30, 90, 50)


def test_a_png_may_have_a_large_profile_or_comment():
    shown = picture_of((CASES / "image-large-png-profile/slide.png").read_bytes())
    assert np.abs(np.int16(shown)[[1, 16], [1, 24]] - [(200, 40, 40), (30, 90, 50)]).max() <= 2
    (notes := PngImagePlugin.PngInfo()).add_text("notes", "x" * 3_000_000, zip=True)
    assert np.array_equal(picture_of(saved(Image.fromarray(RGB), "PNG", pnginfo=notes)), RGB)


@pytest.mark.parametrize("kind", [2, 3, 5, 6])
@pytest.mark.parametrize("top", [4095, 65535])
def test_a_deep_ppm_is_as_the_same_tiff(kind, top):
    values = (RGB if kind in (3, 6) else RGB[..., 0]).astype("u2") * 16
    text = " ".join(map(str, values.flat)).encode()
    body = values.astype(">u2").tobytes() if kind > 3 else text
    content = b"P%d\n# a comment\n64 48\n%d\n" % (kind, top) + body
    spec = structs.replace(SPEC, range=(0, 4095))
    assert picture_of(content, spec) == picture_of(tiff(values), spec)
    old, new = (
        picture_of(content, structs.replace(one, range=(0, 3000))) for one in (RULES_2, SPEC)
    )
    assert traits_of(content).needs_rules_3 == (old != new)


@pytest.mark.parametrize("name", ["plain", "turned", "ten-bits"])
def test_heic_is_read_upright(name):
    shown = np.int16(picture_of((CASES / f"heic/{name}.heic").read_bytes()))
    assert shown.shape == (64, 96, 3)
    assert np.abs(shown[[4, 40], [4, 48]] - [(200, 40, 40), (30, 90, 50)]).max() <= 3


def test_without_its_library_heic_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    Path("images").mkdir()
    Path("images/IMG_1").write_bytes((CASES / "heic/plain.heic").read_bytes())
    extract = ("extract", "--images", "images", *TINY)
    (failure,) = json.loads(invoke(*extract, "--json").stdout)["failed"]
    assert "`pip install pi-heif`" in failure["reason"]
    monkeypatch.delitem(sys.modules, "pi_heif")
    assert ok(*extract)["extracted"] == 1


def test_a_predictor_under_packbits_is_undone():
    values, content = np.arange(192, dtype=np.uint8).reshape(8, 8, 3), io.BytesIO()
    tifffile.imwrite(content, values, compression="packbits", predictor=True)
    assert np.array_equal(picture_of(content.getvalue()), values)
