import io
import json
import logging
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_modality_lut, apply_voi_lut

import pipeline
from pipeline.pictures import dicom, formats
from pipeline.pictures.images import BadImageError, picture_of, traits_of
from tests.pictures.test_images import GREY
from tests.pictures.test_unusual_pictures import SPEC
from tests.support.project import SMALL, TINY, invoke, ok, refused

CASES = Path(__file__).parent / "cases"
SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"  # none is downloaded
RAMP = GREY.astype(np.uint16) * 16
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024}
WINDOW = {"WindowCenter": 40, "WindowWidth": 400}
EXTRACT = ("extract", *TINY, "--images")


def item(**fields):
    made = Dataset()
    made.update(fields)
    return made


def scan(values=RAMP, colours="MONOCHROME2", bits=12, syntax=None, frame=None, **fields):
    made = item(SOPClassUID=uid.SecondaryCaptureImageStorage)
    made.set_pixel_data(values, colours, bits)
    made.update(fields)
    made.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    if frame:
        made.PixelData = encapsulate([bytes(frame)])
    made.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def grey(content, spec=None):
    return np.asarray(picture_of(content, spec), int)[..., 1]


def table(first, bits, levels):
    made = Dataset()
    made.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(levels), first, bits])
    made.add_new("LUTData", "OW", np.array(levels, "<u2").tobytes())
    return [made]


@given(
    slope=st.sampled_from([1, 0.5, 2]),
    centre=st.integers(-500, 2000),
    width=st.integers(2, 3000),
    function=st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"]),
    colours=st.sampled_from(["MONOCHROME1", "MONOCHROME2"]),
)
def test_a_window_gives_what_pydicom_computes(slope, centre, width, function, colours):
    window = {"WindowCenter": [centre, 0], "WindowWidth": [width, 9], "VOILUTFunction": function}
    content = scan(colours=colours, RescaleSlope=slope, RescaleIntercept=-1024, **window)
    read = pydicom.dcmread(io.BytesIO(content))
    with np.errstate(over="ignore"):
        windowed = apply_voi_lut(apply_modality_lut(read.pixel_array, read), read)
    expected = (windowed + 1024) / (4095 * slope) * 255
    expected = 255 - expected if colours == "MONOCHROME1" else expected
    assert np.abs(grey(content) - expected).max() <= 0.51


def test_tables_and_functional_groups_are_followed():
    falling = table(-1024, 8, 255 - np.arange(4096) // 16)
    assert np.array_equal(grey(scan(**CT, **WINDOW, VOILUTSequence=falling)), 255 - GREY)
    halving = scan(ModalityLUTSequence=table(0, 16, np.arange(4096) // 16))
    assert np.array_equal(grey(halving, structs.replace(SPEC, range=(0, 255))), GREY)
    enhanced = scan(
        SharedFunctionalGroupsSequence=[item(PixelValueTransformationSequence=[item(**CT)])],
        PerFrameFunctionalGroupsSequence=[item(FrameVOILUTSequence=[item(**WINDOW)])],
    )
    assert np.array_equal(grey(enhanced), grey(scan(**CT, **WINDOW)))
    inverted = scan(GREY, "MONOCHROME1", 8, PresentationLUTShape="INVERSE")
    assert np.array_equal(grey(inverted), 255 - GREY)
    for useless in ({"WindowCenter": 0, "WindowWidth": 0}, {"WindowWidth": None}):
        assert np.array_equal(grey(scan(**useless)), grey(scan()))


@pytest.mark.parametrize("signed", [False, True])
def test_every_lossless_compression_gives_the_same_pixels(signed):
    values = RAMP.astype(np.int16) - 2048 if signed else RAMP
    codes = values.view(np.uint16) & 4095
    frames = {
        uid.JPEGLosslessSV1: imagecodecs.jpeg8_encode(codes, lossless=True, bitspersample=12),
        uid.JPEGLSLossless: imagecodecs.jpegls_encode(values.view(np.uint16)),
        uid.JPEG2000Lossless: imagecodecs.jpeg2k_encode(values, 0, codecformat="j2k"),
        uid.HTJ2KLossless: imagecodecs.htj2k_encode(values, reversible=True),
        uid.DeflatedExplicitVRLittleEndian: None,
        uid.ImplicitVRLittleEndian: None,
    }
    for syntax, frame in frames.items():
        assert np.array_equal(grey(scan(values, syntax=syntax, frame=frame)), grey(scan(values)))


@pytest.mark.parametrize("interleave", [0, 1, 2])
def test_colour_jpeg_ls_in_each_layout(interleave):
    name = ("plane", "line", "sample")[interleave]
    content = (CASES / "jpeg-ls" / f"{name}.dcm").read_bytes()
    assert np.array_equal(picture_of(content), np.dstack([GREY, 255 - GREY, GREY // 2]))


def test_pydicoms_samples_are_each_read_or_refused_by_name():
    result = json.loads(invoke(*EXTRACT, SAMPLES, "--json").stdout)
    reasons = {failure["image"]: failure["reason"] for failure in result["failed"]}
    read = set(pipeline.FeatureStore("features.zarr").images)
    names = {path.name for path in SAMPLES.glob("*.dcm")}
    assert names <= read | reasons.keys()
    assert "dicomdirtests/77654033/CR1/6154" in read
    assert "dicomdirtests/DICOMDIR" not in reasons
    assert {name for name, reason in reasons.items() if "damaged" in reason} <= {
        "JPEG2000-embedded-sequence-delimiter.dcm",  # all four are broken on purpose
        "MR_truncated.dcm",
        "badVR.dcm",
        "no_meta.dcm",
    }
    assert "several frames" in reasons["examples_ybr_color.dcm"]
    assert "no picture" in reasons["rtplan.dcm"]

    def alike(pattern, bound):
        pictures = [picture_of(path.read_bytes()) for path in sorted(SAMPLES.glob(pattern))]
        assert len(pictures) > 1
        assert all(np.abs(np.int16(one) - pictures[0]).mean() <= bound for one in pictures)

    alike("MR_small*", 0)
    alike("SC_rgb_[dg]*", 8)  # lossy, and some with colours at half the resolution
    for name in ("ExplVR_BigEnd", "examples_jpeg2k", "SC_jpeg_no_color_transform", "SC_rgb_rle"):
        path = SAMPLES / f"{name}.dcm"
        assert np.array_equal(picture_of(path.read_bytes()), pydicom.dcmread(path).pixel_array)


def test_scans_are_known_by_content_and_the_rest_is_named_or_counted():
    assert ok(*EXTRACT, CASES / "dicom-called-damaged", "--features", "a")["extracted"] == 2
    shutil.copytree(CASES / "scans-passed-over", "images")
    whole = scan(syntax=uid.ImplicitVRLittleEndian)
    Path("images/1.2.3").write_bytes(whole[whole.index(b"\x08\0\x16\0") :])  # with no preamble
    for name in ("notes.txt", "film.mov"):
        Path("images", name).write_text("BM is no bitmap")
    done = invoke(*EXTRACT, "images", "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["passed_over"]) == (1, 2)
    assert result["failed"] == [{"image": "volume.nii.gz", "reason": formats.VOLUME}]
    assert "Passed over 2 files with no picture: film.mov, notes.txt." in done.stderr
    scans = {"IM0001", "chest.dicom", "slice.IMA", "slide.svs", "1.2.3"}
    assert scans <= set(pipeline.FeatureStore("features.zarr").images)


def train_on(*names, options=()):
    rows = "".join(f"{name},which,{name}\n" for name in names)
    for split in ("train", "val"):
        Path(f"{split}.csv").write_text(f"image,question,answer\n{rows}")
    ok("train", "--epochs", 1, *SMALL, *options)


def test_windows_and_the_range_are_the_same_for_extract_and_ask():
    Path("images").mkdir()
    own, bare = scan(**CT, **WINDOW), scan(**CT)
    Path("images/own").write_bytes(own)
    assert ok(*EXTRACT, "images")["range"] is None
    Path("images/bare").write_bytes(bare)
    low, high = ok(*EXTRACT, "images")["range"]
    assert -1024 <= low < -900 < 2900 < high <= 3056
    spec = pipeline.FeatureStore("features.zarr").identity
    assert np.array_equal(grey(own, spec), grey(own))
    assert "window" in refused(*EXTRACT, "images", "--range", f"{low},{high}")
    train_on("own", "bare")
    run = pipeline.load_run("runs/default")
    for name, content in {"own": own, "bare": bare}.items():
        assert run.ask(f"images/{name}", "which") == run.ask(picture_of(content, spec), "which")

    ok(*EXTRACT, "images", "--range", f"{low},{high}", "--features", "given")
    given = pipeline.FeatureStore("given")
    assert np.array_equal(*given.read(["own", "bare"]))
    assert "--like RUN" in refused("eval", "--features", "given")
    ok("extract", "--images", "images", "--like", "runs/default", "--features", "like")
    ok("eval", "--features", "like")


def test_no_header_field_reaches_a_file_a_message_a_warning_or_a_log(caplog):
    secret, said = "Zoltana", []
    fields = {"PatientName": secret, "SpecificCharacterSet": "ISO_IR 100", "ImageComments": secret}
    sound = scan(**fields, WindowCenter="1234567", WindowWidth="4000000")
    files = {
        "sound": sound,
        "other": scan(GREY, bits=8, **fields),
        "charset": sound.replace(b"ISO_IR 100", b"Zoltana   "),
        "window": sound.replace(b"1234567", b"Zoltana"),
        "colours": sound.replace(b"MONOCHROME2", b"Zoltana    "),
        "syntax": sound.replace(b"1.2.840.10008.1.2.1\0", b"Zoltana.10008.1.2.1\0"),
        "cut": sound[:-9],
    }
    Path("images").mkdir()
    for name, content in files.items():
        Path("images", name).write_bytes(content)
    caplog.set_level(logging.DEBUG, "pydicom")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        said.append(invoke(*EXTRACT, "images", "--json").output)
        train_on("sound", "other")
        for command in ("report",), ("pack", "--output", "model.pack"):
            done = invoke(*command)
            assert done.exit_code == 0
            said.append(done.output)
        said += [invoke("ask", f"images/{name}", "which").output for name in files]
        assert secret not in "".join([*said, caplog.text, *(str(one.message) for one in caught)])
        pydicom.dcmread("images/charset")  # which shows the danger, and that settings come back
    assert secret in caplog.text
    assert secret in str(caught[-1].message)
    assert said[0].count("Failed: ") == 4
    written = [path for path in Path().rglob("*") if path.is_file() and "images" not in path.parts]
    assert not [path for path in written if secret.encode() in path.read_bytes()]


def test_frames_that_the_header_does_not_count_are_not_cut():
    frame = bytes(imagecodecs.jpegls_encode(RAMP))
    packed = pydicom.dcmread(io.BytesIO(scan(syntax=uid.JPEGLSLossless, frame=frame)))
    packed.PixelData = encapsulate([frame] * 2)
    packed.save_as(file := io.BytesIO())
    for content in (file.getvalue(), scan(PixelData=RAMP.tobytes() * 2)):
        with pytest.raises(BadImageError, match="several frames"):
            picture_of(content)


def test_a_small_file_cannot_claim_much_memory(monkeypatch):
    with pytest.raises(BadImageError, match="limit"):
        picture_of(scan(Rows=60000, Columns=60000))
    Image.new("L", (900, 900)).save(frame := io.BytesIO(), "JPEG")
    with pytest.raises(BadImageError, match="damaged"):
        picture_of(scan(GREY, bits=8, syntax=uid.JPEGBaseline8Bit, frame=frame.getvalue()))
    for module in (formats, dicom):
        monkeypatch.setattr(module, "MAX_FILE_BYTES", 5000)
    with pytest.raises(BadImageError, match="limit"):
        picture_of(scan(syntax=uid.DeflatedExplicitVRLittleEndian, ImageComments="x" * 9000))


@given(st.integers(128, 600), st.integers(0, 255), st.booleans())
def test_damage_gives_pixels_or_a_reason(at, byte, cut):
    content = scan(**CT, **WINDOW)
    damaged = content[:at] + bytes([byte]) + (b"" if cut else content[at + 1 :])
    traits_of(damaged)
    with suppress(BadImageError):
        assert picture_of(damaged).mode == "RGB"
