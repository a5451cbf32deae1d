import errno
import ntpath
import os
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.system import files
from pipeline.system.files import from_printable, link_or_copy, printable, write_bytes


def test_writing_where_calls_fail_as_on_windows(monkeypatch):
    real_open, writable, synced = os.open, {}, []

    def opening(path, flags, *rest, **options):
        if Path(path).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied")
        descriptor = real_open(path, flags, *rest, **options)
        writable[descriptor] = flags & (os.O_RDWR | os.O_WRONLY)
        return descriptor

    def syncing(descriptor):
        if not writable[descriptor]:
            raise OSError(errno.EBADF, "Bad file descriptor")
        synced.append(descriptor)

    monkeypatch.setattr(os, "open", opening)
    monkeypatch.setattr(os, "fsync", syncing)
    with files.locked(Path("folder")):
        write_bytes(Path("folder/file"), b"new")
    link_or_copy(Path("folder/file"), Path("other"))
    assert Path("other").read_bytes() == b"new"
    assert synced


def test_a_share_that_cannot_sync_folders_is_written_but_a_failing_disk_is_not(monkeypatch):
    def syncing(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", syncing)
    code = errno.EINVAL
    write_bytes(Path("file"), b"new")
    code = errno.EIO
    with pytest.raises(OSError, match="file"):
        write_bytes(Path("file"), b"newer")


def test_a_path_on_another_drive_stays_whole(monkeypatch):
    monkeypatch.setattr(os.path, "relpath", ntpath.relpath)
    assert files.relative_path("D:/photos", "C:/project").endswith("D:/photos")


def test_a_link_where_possible_and_a_copy_elsewhere(monkeypatch):
    def across_disks(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    source = Path("source")
    source.write_bytes(b"weights")
    Path("symbolic").symlink_to(source)
    for _ in range(2):
        link_or_copy(Path("symbolic"), Path("run/linked"))
    assert Path("run/linked").samefile(source)
    write_bytes(source, b"replaced")
    monkeypatch.setattr(Path, "hardlink_to", across_disks)
    link_or_copy(source, Path("run/copied"))
    found = {path.name: path.read_bytes() for path in Path("run").iterdir()}
    assert found == {"linked": b"weights", "copied": b"replaced"}


@given(st.binary().filter(lambda name: b"\\" not in name))
def test_any_path_survives_being_text(name):
    assert os.fsencode(from_printable(printable(os.fsdecode(name)).encode().decode())) == name
