import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.encoders.spec import Extraction
from pipeline.errors import PipelineError
from pipeline.pictures import decoding
from pipeline.pictures.images import pixels_of
from pipeline.pictures.sources import Source
from tests.support.project import TINY, ok, refused, relative_error, write_pictures


def write_photo(name, seed=0, size=(400, 300), **options):
    blobs = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC).save(name, **options)


@pytest.mark.parametrize(("side", "size"), [(32, (50, 38)), (100, (200, 150)), (160, (400, 300))])
def test_a_reduced_jpeg_is_upright_and_never_smaller_than_asked(side, size):
    turned = Image.Exif()
    turned[0x0112] = 6
    write_photo("photo.jpg", exif=turned)
    reduced = Image.open("photo.jpg")
    reduced.draft(None, (side, side))
    assert reduced.size == size
    spec = Extraction(backbone="", weights="", size=side, decode="reduced")
    expected = reduced.rotate(-90, expand=True).resize((side, side), Image.Resampling.BILINEAR)
    assert np.array_equal(pixels_of(Path("photo.jpg").read_bytes(), spec), expected)


def test_reduced_decoding_is_recorded_and_reproduced():
    Path("images").mkdir()
    write_photo("images/a.jpg")
    write_photo("images/b.png", 1)
    extract = ("extract", "--images", "images", *TINY, "--precision", "fp32", "--device", "cpu")
    ok(*extract, "--features", "full.zarr")
    ok(*extract, "--decode", "reduced")
    assert "decode" in refused(*extract, "--decode", "full")
    write_photo("images/same-pixels.jpg", comment="other bytes")
    assert ok(*extract)["extracted"] == 1
    reduced, full = (pipeline.FeatureStore(name) for name in ("features.zarr", "full.zarr"))
    assert torch.equal(reduced.read(["b.png"]), full.read(["b.png"]))
    assert 0.01 < relative_error(reduced.read(["a.jpg"]), full.read(["a.jpg"])) < 0.2
    assert relative_error(reduced.read(["same-pixels.jpg"]), reduced.read(["a.jpg"])) < 0.001
    for split in ("train.csv", "val.csv"):
        Path(split).write_text("image,question,answer\na.jpg,which,a\nb.png,which,b\n")
    ok("train", "--epochs", 1, "--set", "word_vectors=none", "--set", "precision=fp32")
    ask = partial(pipeline.load_run("runs/default").ask, question="which")
    small = Image.open("images/a.jpg")
    small.draft(None, (32, 32))
    assert ask("images/a.jpg") == ask(small)
    assert ask("images/a.jpg") != ask(Image.open("images/a.jpg"))


def test_processes_decode_as_threads_do(monkeypatch):
    write_pictures("images", 9)
    Path("images/bad.png").write_bytes(b"no picture")
    files = sorted(Path("images").iterdir())
    jobs = [decoding.Job(file.name, Source(str(file))) for file in files]
    each = partial(decoding.decode_batch, spec=Extraction(backbone="", weights="", size=32))
    batches = [jobs[:4], jobs[4:9], jobs[9:]]
    on_threads = list(decoding.decode_ahead(each, batches, 10, 2))
    assert [len(batch.reasons) for batch in on_threads] == [0, 0, 1]
    monkeypatch.setattr(decoding, "WORTH_PROCESSES", 0)
    np.testing.assert_equal(list(decoding.decode_ahead(each, batches, 10, 2)), on_threads)
    with pytest.raises(PipelineError, match="was killed"):
        list(decoding.decode_ahead(partial(exec, "import os; os._exit(1)"), [{}], 1, 1))


def test_decoders_end_with_a_parent_that_is_killed():
    program = (
        "from pipeline.pictures.decoding import *; "
        "results = decode_ahead(len, [[0] * 1000] * 9, 9000, 2); "
        "print(next(results), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        assert parent.stdout.readline() == b"1000\n"
        assert len(psutil.Process(parent.pid).children()) >= 2
        parent.kill()
        # They hold the pipe open for as long as they live.
        assert parent.communicate(timeout=60)[0] == b""


def test_two_streams_of_decoding_processes_leave_the_callers_script_in_place(monkeypatch):
    monkeypatch.setattr(decoding, "WORTH_PROCESSES", 0)
    main = sys.modules["__main__"]
    streams = [decoding.decode_ahead(len, [[1], [1, 2]], 2, 1) for _ in range(2)]
    assert [*zip(*streams, strict=True)] == [(1, 1), (2, 2)]
    assert sys.modules["__main__"] is main
