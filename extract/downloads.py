"""Fetching VQA's questions and COCO's images, resumably, and unpacking them safely."""

import http.client
import shutil
import ssl
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pipeline.errors import PipelineError
from pipeline.system.console import Progress, counted, human_bytes, say
from pipeline.system.files import file_hash, locked

VQA = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
COCO = "http://images.cocodataset.org/zips"  # plain HTTP, which the checksums make up for
IMAGES = {
    "train": ("train2014", "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"),
    "val": ("val2014", "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"),
    "test": ("test2015", "1a2aa896b81140a850a78fa8bff07d455698d2abf364ff05721763458a8101ca"),
}
# As ParlAI publishes them.
QUESTIONS = {
    "Questions_Train": "c3b2bb6155528eeae95e0a914af394d6f0d98f8f2b51012c44b27778e1a96707",
    "Questions_Val": "e8839be5de2d711989bf0adc82e6717d1ce307d27c9b1dfb0abf413b79a5d4d0",
    "Questions_Test": "bd080c297fc863bf8258caa4864d3b5afab29373375a6637f8546338291e28c0",
    "Annotations_Train": "a5f5f97c162a4ad44896be08bac6deaa258aa3fec281afcc84fe85ae44cb1ebc",
    "Annotations_Val": "29377c35186d90aeab3e61bdad890f51215d1f88b700bd22ef19004d73bf284f",
    "v2_Questions_Train": "05a64b6e2582d06d7585f5429674a9a33851878be1bff9f8668cdcf792df611e",
    "v2_Questions_Val": "e71f6c5c3e97a51d050f28243e262b28cd0c48d11a6b4632d769d30d3f93222a",
    "v2_Questions_Test": "982e2e687a86514b78ea83af356d151976c5e3fb4168a29ca543610574082ad7",
    "v2_Annotations_Train": "fb101bcefe91422c543c2bb6d70af11eb3119d0ff745ae283d09acdf66250853",
    "v2_Annotations_Val": "0caae7c8d1dafd852727f5ac046bc1efca9b72026bd6ffa34fc489f3a7b3291e",
}
WORK = ".downloads"
TIMEOUT_SECONDS, PAUSE_SECONDS, TRIES, BLOCK = 60, 1, 4, 1 << 20
NETWORK = (
    urllib.error.URLError,
    http.client.HTTPException,
    ConnectionError,
    TimeoutError,
    ssl.SSLError,
)


class Archive(NamedTuple):
    url: str
    into: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def questions_folder(dataset: str, folder: Path) -> str:
    """vqa/, unless the other version is there: one folder must hold one data set."""
    files = [path.name for path in folder.glob("vqa/*mscoco*.json")]
    versions = {"vqa2" if name.startswith("v2_") else "vqa1" for name in files}
    taken = bool(versions) and dataset not in versions
    return dataset if taken or any(folder.glob(f"{dataset}/*mscoco*.json")) else "vqa"


def archives(
    dataset: str, into: str, splits: Iterable[str], images: bool, mirror: str | None
) -> list[Archive]:
    prefix, mirror = "v2_" if dataset == "vqa2" else "", mirror and mirror.rstrip("/")
    if mirror and not mirror.startswith(("http://", "https://")):
        raise PipelineError(f"--mirror takes an http:// or https:// address; got {mirror}.")
    wanted = []
    for split in dict.fromkeys(splits):
        for part in ("Questions",) if split == "test" else ("Questions", "Annotations"):
            name = f"{prefix}{part}_{split.title()}"
            wanted.append(Archive(f"{mirror or VQA}/{name}_mscoco.zip", into, QUESTIONS[name]))
        if images:
            name, sha256 = IMAGES[split]
            wanted.append(Archive(f"{mirror or COCO}/{name}.zip", "coco", sha256))
    return wanted


def download_all(wanted: Sequence[Archive], folder: Path) -> list[str]:
    """Return the names of the archives that were not already unpacked."""
    work = folder / WORK
    with locked(work):
        sizes = {archive: _size(archive) for archive in wanted if not _is_unpacked(archive, folder)}
        if sizes:
            # Each archive is deleted once unpacked, so only one is ever held twice.
            total, free = sum(sizes.values()), shutil.disk_usage(folder).free
            held = sum(f.stat().st_size for a in sizes if (f := work / a.name).exists())
            need = total + max(sizes.values()) - held
            say(
                f"Downloading {human_bytes(total)} in {counted(len(sizes), 'archive')}. That takes "
                f"about {human_bytes(need)} of disk; {human_bytes(free)} is free."
            )
            if free < total - held:
                raise PipelineError(f"{folder} has too little space. Choose another --folder.")
        for archive, size in sizes.items():
            file = work / archive.name
            _fetch(archive, file, size)
            if file_hash(file) != archive.sha256:
                raise _discard(file, "it fails its checksum")
            try:
                names = _unpack(file, folder / archive.into)
            except (zipfile.BadZipFile, zlib.error) as error:
                raise _discard(file, str(error)) from None
            _listing(archive, folder).write_text("\n".join([*names, "."]), "utf-8")
            file.unlink()
    return [archive.name for archive in sizes]


def _listing(archive: Archive, folder: Path) -> Path:
    return folder / WORK / f"{archive.name}.unpacked"


def _is_unpacked(archive: Archive, folder: Path) -> bool:
    listing = _listing(archive, folder)
    names = listing.read_text("utf-8").splitlines() if listing.exists() else []
    return names[-1:] == ["."] and all((folder / archive.into / name).exists() for name in names)


def _discard(file: Path, reason: str) -> PipelineError:
    file.unlink()
    return PipelineError(
        f"{file.name} arrived damaged ({reason}). Repeat the command to refetch it. If that fails "
        "too, the server holds another file: name a --mirror."
    )


def _unreachable(archive: Archive, error: object) -> PipelineError:
    return PipelineError(
        f"Cannot download {archive.url} ({error}). Check the network, or name a --mirror. What has "
        "arrived is kept: the same command continues."
    )


def _size(archive: Archive) -> int:
    request = urllib.request.Request(archive.url, method="HEAD")
    for failures in range(TRIES):
        time.sleep(failures * PAUSE_SECONDS)
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                return int(response.headers["Content-Length"])
        except (*NETWORK, TypeError, ValueError) as error:
            problem = error
            if not _may_pass(error):
                break
    raise _unreachable(archive, problem)


def _may_pass(error: Exception) -> bool:
    """A broken connection or a busy server, as against a wrong address or certificate."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500 or error.code == 429
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    lasting = (ssl.SSLCertVerificationError, ConnectionRefusedError, TimeoutError)
    return isinstance(cause, NETWORK) and not isinstance(cause, lasting)


def _fetch(archive: Archive, file: Path, size: int) -> None:
    failures, problem = 0, "the connection ended early"
    while (have := file.stat().st_size if file.exists() else 0) < size:
        if failures == TRIES:
            raise _unreachable(archive, problem)
        time.sleep(failures * PAUSE_SECONDS)
        request = urllib.request.Request(archive.url, headers={"Range": f"bytes={have}-"})
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                start = have if response.status == http.client.PARTIAL_CONTENT else 0
                with file.open("ab") as out, Progress(archive.name, size, "B", start) as progress:
                    out.truncate(start)
                    while block := response.read1(BLOCK):
                        progress.advance(out.write(block))
        except NETWORK as error:
            problem = str(error)
        failures = 0 if file.exists() and file.stat().st_size > have else failures + 1


def _unpack(file: Path, target: Path) -> list[str]:
    """Write plain files under `target` only, each whole or not at all, and replace none."""
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        for member in members:
            path = PurePosixPath(member.filename)
            if path.is_absolute() or ".." in path.parts or set(member.filename) & set("\\:\n"):
                raise zipfile.BadZipFile(f"{member.filename!r} would land outside {target}")
        members_left = [m for m in members if not _is_there(m, target)]
        if sum(member.file_size for member in members_left) > shutil.disk_usage(file).free:
            raise PipelineError(f"Too little space to unpack {file}. Free some, and repeat this.")
        with Progress(f"Unpacking {file.name}", len(members_left), "files") as progress:
            for member in members_left:
                path_there = target / member.filename
                path_there.parent.mkdir(parents=True, exist_ok=True)
                partial = path_there.with_name(f".{path_there.name}.partial")
                with archive.open(member) as source, partial.open("wb") as out:
                    shutil.copyfileobj(source, out, BLOCK)
                partial.replace(path_there)
                progress.advance(1)
    return [member.filename for member in members]


def _is_there(member: zipfile.ZipInfo, target: Path) -> bool:
    path = target / member.filename
    if not path.exists() or not path.stat().st_size:  # a power cut can leave a file empty
        return False
    if path.stat().st_size != member.file_size:
        raise PipelineError(f"{path} exists and differs from the download. Move it away first.")
    return True
