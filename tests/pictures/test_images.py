import io
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.pictures import formats
from pipeline.pictures.images import BadImageError, picture_of
from tests.support.project import TINY, invoke, ok, picture, write_pictures

GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(width, height, depth, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + body + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *((mode, "PNG") for mode in ("L", "LA", "P", "RGB", "RGBA")),
        *((mode, "TIFF") for mode in ("CMYK", "I", "F")),
        ("CMYK", "JPEG"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
    ],
)
def test_every_mode_gives_the_same_picture(mode, format):
    decoded = np.asarray(
        picture_of(
            saved(Image.fromarray(GREY).convert(mode), format, quality=98)
            if format in ("JPEG", "WEBP")
            else saved(Image.fromarray(GREY).convert(mode), format)
        )
    )
    assert np.abs(decoded - GREY[..., None].astype(int)).max() <= (
        4 if format in ("JPEG", "WEBP") else 0
    )


@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_sixteen_bit_files_use_the_range_of_their_data(top):
    deep = np.rint(GREY * (top / 255)).astype(np.uint16)
    colour = png(32, 8, 16, [row.repeat(3).astype(">u2").tobytes() for row in deep])
    for content in (
        saved(Image.fromarray(deep), "PNG"),
        saved(Image.fromarray(deep), "TIFF"),
        colour,
    ):
        assert np.array_equal(np.asarray(picture_of(content))[..., 1], GREY)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation(format):
    exif, upright = Image.Exif(), picture(0)
    exif[0x0112] = 6
    content = saved(upright.rotate(90, expand=True), format, exif=exif, lossless=True)
    assert np.array_equal(picture_of(content), upright)


def test_transparency_is_laid_on_white():
    ink = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    assert np.asarray(picture_of(saved(ink, "PNG"))).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_001, 60_000])
def test_an_oversized_image_is_refused_from_its_header(side):
    with pytest.raises(BadImageError, match=f"{formats.MAX_PIXELS:,} pixels"):
        picture_of(png(side, side, 8, [b""]))


def test_a_messy_folder():
    folder = Path("images")
    (folder / "a b/ü").mkdir(parents=True)
    (folder / ".cache").mkdir()
    good = ["a b/ü/[1] 猫?.JPG", "really-png.jpg", "no-extension", os.fsdecode(b"caf\xe9.png")]
    for seed, name in enumerate([*good, ".hidden.png", ".cache/x.png"]):
        picture(seed).save(folder / name, "PNG")
    write_pictures("elsewhere", 1, first=20)
    (folder / "linked").symlink_to("../elsewhere")
    (folder / "a b/loop").symlink_to("..")
    (folder / "above").symlink_to("..")
    (folder / "itself").symlink_to("itself")
    (folder / "notes.txt").write_text("not a picture")
    os.mkfifo(folder / "pipe")
    (folder / "broken.png").symlink_to("nowhere")
    (folder / "empty.jpg").touch()
    (folder / "cut.jpg").write_bytes(saved(picture(9, size=(200, 200)), "JPEG")[:3000])
    (folder / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(50))

    result = invoke("extract", "--images", folder, *TINY, "--json")
    assert result.exit_code == 1
    reasons = {f["image"]: f["reason"] for f in json.loads(result.stdout)["failed"]}
    expected = {
        "broken.png": "link",
        "cut.jpg": "truncated",
        "empty.jpg": "empty",
        "phone.HEIC": "damaged",
    }
    assert reasons.keys() == expected.keys()
    assert all(word in reasons[name] for name, word in expected.items())
    names = {*good[:3], "caf\\xe9.png", "linked/20.png"}
    assert set(pipeline.FeatureStore.open("features.zarr").images) == names

    for name in expected:
        (folder / name).unlink()
    picture(9).save(folder / "cut.jpg")
    again = ok("extract", "--images", folder, *TINY)
    assert (again["extracted"], again["skipped"], again["failed"]) == (1, 5, [])
