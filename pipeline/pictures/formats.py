"""Which files are pictures, the limits on them, and the reasons why one cannot be used."""

import re

MAX_PIXELS = 100_000_000
MAX_FILE_BYTES = 1 << 30  # of a file, and of its decoded values
FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, BMP, TIFF, GIF, PPM and DICOM"
SIGNATURE_BYTES = 512

# Without its preamble, DICOM begins with a tag of group 2 or 8, and soon names the standard.
DICOM = re.compile(rb".{128}DICM|(\x02\0|\x08\0|\0\x08).{6,400}?1\.2\.840\.10008\.", re.DOTALL)
TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
HEIC = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1(?!.{4,28}avi[fs]))", re.DOTALL)
OTHERS = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP|....ftyp(avi[fs]|m[is]f1)|GIF8[79]a|BM....\0{4}"
    rb"|P[1-6f]\s+(#[^\n]*\n\s*)*[0-9]+\s+[0-9]+\s",
    re.DOTALL,
)


def _suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


# A file of such a name is reported if it cannot be decoded. Any other is known by its content.
PICTURE_SUFFIXES = _suffixes(
    "jpg jpeg jpe jfif png webp avif heic heif bmp tif tiff gif ppm pgm pbm pnm dcm dicom "
    "jxl jp2 j2k svg psd tga exr dng cr2 cr3 nef arw orf raf rw2"
)
VOLUME_SUFFIXES = _suffixes("nii nii.gz nrrd nhdr mha mhd mgz mgh mnc czi lif nd2 oib oir mrxs")
VOLUME = "a format for volumes and stacks, which is not read; export each view as PNG or TIFF"


class BadImageError(Exception):
    """The reason why a file cannot be used as an image."""


def looks_like_picture(start: bytes) -> bool:
    return any(signature.match(start) for signature in (OTHERS, TIFF, DICOM, HEIC))


def several_frames() -> BadImageError:
    return BadImageError(
        "holds several frames, slices or pages; save the one that is meant as a file of its own"
    )


def too_large() -> BadImageError:
    return BadImageError(
        f"larger than the limit of {MAX_PIXELS:,} pixels or {MAX_FILE_BYTES:,} bytes; scale it down"
    )


def check_size(pixels: int, decoded_bytes: int = 0) -> None:
    if pixels > MAX_PIXELS or decoded_bytes > MAX_FILE_BYTES:
        raise too_large()
