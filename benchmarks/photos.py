"""Folders of pictures, as many as a job needs. Each is made once."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
ORIGINALS = 16
COCO, PHONE = (640, 480), (4000, 3000)


def name(number: int) -> str:
    return f"{number:012d}.jpg"


def copies(source: Path | None, work: Path, count: int, size: tuple[int, int] | None) -> Path:
    """Shifted copies of the source's photos, or of drawn ones: no two have the same content."""
    paths = sorted(p for p in source.rglob("*") if p.suffix.lower() in SUFFIXES) if source else []
    if source and not paths:
        raise SystemExit(f"{source} holds no {', '.join(SUFFIXES)} files.")

    @cache
    def original(which: int) -> Image.Image:
        if not paths:
            return _drawn(which, size or COCO)
        with Image.open(paths[which * len(paths) // kinds]) as file:
            photo = file.convert("RGB")
        return _grainy(photo.resize(size), which) if size else photo

    def make(number: int, path: Path) -> None:
        shift, which = divmod(number, kinds)
        photo = original(which)
        down, right = divmod(shift, photo.width)
        ImageChops.offset(photo, right, down + 3 * right).save(path, quality=95)

    kinds = min(len(paths) or ORIGINALS, 4 if size == PHONE else ORIGINALS)
    return _filled(work / "-".join(map(str, ("photos", count, *(size or ())))), count, make)


def dots(work: Path, count: int) -> Path:
    """Pictures of one pixel, for when only their number matters."""

    def make(number: int, path: Path) -> None:
        Image.new("RGB", (1, 1), tuple(number.to_bytes(3))).save(path.with_suffix(".bmp"))

    return _filled(work / f"dots-{count}", count, make)


def _filled(target: Path, count: int, make: Callable[[int, Path], None]) -> Path:
    if not target.exists():
        partial = target.with_suffix(".partial")  # so that a killed job leaves no half folder
        partial.mkdir(exist_ok=True)
        with ThreadPoolExecutor(4) as pool:
            for _ in pool.map(lambda number: make(number, partial / name(number)), range(count)):
                pass
        partial.rename(target)
    return target


def _drawn(seed: int, size: tuple[int, int]) -> Image.Image:
    """Shading, edges and grain, which take about as many bytes as a photo's."""
    random = np.random.default_rng(seed)
    picture = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(size)
    draw = ImageDraw.Draw(picture)
    for _ in range(150):
        corner, extent = random.random(2) * size, random.random(2) ** 3 * size / 3
        shape = draw.ellipse if random.random() < 0.5 else draw.rectangle
        shape([*corner, *corner + extent], tuple(random.integers(256, size=3)))
    return _grainy(picture, seed)


def _grainy(picture: Image.Image, seed: int) -> Image.Image:
    """An enlarged photo is smoother than a camera's, and so quicker to decode."""
    most = 5 if picture.size == PHONE else 12
    shape = picture.height, picture.width, 1
    grain = np.random.default_rng(seed).integers(-most, most + 1, shape, dtype=np.int16)
    return Image.fromarray((np.asarray(picture) + grain).clip(0, 255).astype(np.uint8))
