"""The pictures that questions are matched with: a store's, or those that lie in some folders."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import PipelineError, examples
from pipeline.pictures.listing import Failure, Listing, find_images
from pipeline.pictures.spec import PIXEL_RULES
from pipeline.questions.dataset import DataSet
from pipeline.questions.matching import CONTENT, ImageMatcher
from pipeline.questions.table import distinct
from pipeline.store.origins import Entry
from pipeline.store.scan import identify
from pipeline.system.console import doing
from pipeline.system.files import printable


class Pictures(Protocol):
    """What matching questions needs of a `FeatureStore`."""

    path: str
    images: list[str]  # the names that can be used

    @property
    def index(self) -> Mapping[str, Entry]: ...

    @property
    def damaged(self) -> Mapping[int, str]: ...

    @property
    def matcher(self) -> ImageMatcher: ...

    def folders(self) -> list[Path]: ...

    def check_current(self, names: Iterable[str]) -> None: ...

    def why_lacking(self) -> str: ...


class Folders:
    """The pictures in some folders as they are now, named from the folder that holds them all."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        given = list(dict.fromkeys(Path(path).expanduser() for path in paths))
        self.path = examples([printable(path) for path in given])
        self._listings = [find_images(path) for path in given]
        try:
            self._root = Path(os.path.commonpath(self.folders()))
        except ValueError:
            raise PipelineError("Give --images one folder, or several on one drive.") from None
        self.files = {
            prefix + name: source
            for listing in self._listings
            for prefix in [self._prefix(listing)]
            for name, source in listing.files.items()
        }
        self.index: dict[str, Entry] = {}
        self.images: list[str] = []
        self.damaged: dict[int, str] = {}
        self._reasons: dict[str, str] = {}
        self._scanned: dict[Any, Any] = {}

    def folders(self) -> list[Path]:
        return [listing.folder.resolve() for listing in self._listings]

    def _prefix(self, listing: Listing) -> str:
        inside = listing.folder.resolve().relative_to(self._root)
        return "".join(f"{printable(part)}/" for part in inside.parts)

    def listing(self) -> Listing:
        """As of one folder, for `extract`."""
        failed = [
            Failure(self._prefix(one) + f.image, f.reason)
            for one in self._listings
            for f in one.failed
        ]
        passed_over = [name for one in self._listings for name in one.passed_over]
        return Listing(self._root, self.files, failed, passed_over, self._scanned)

    @cached_property
    def _by_name(self) -> ImageMatcher:
        return ImageMatcher({name: (name, printable(self._root)) for name in self.files})

    def match(self, reference: str, split: str | None, homes: Sequence[str]) -> str | None:
        """As `matcher`, but the pictures are read only once their names leave one in doubt."""
        if not self.index:
            with suppress(PipelineError):
                if not reference.startswith(CONTENT):
                    return self._by_name.match(reference, split, homes)
            self.identify({})
        return self.matcher.match(reference, split, homes)

    @doing("Finding each question's picture")
    def keep_asked(self, data: DataSet, splits: Iterable[str]) -> None:
        """Forget the pictures that no question asks about, if they are the majority."""
        asked = set()
        try:
            for split in splits:
                references = distinct(data.read(split).table["image"])[0]
                if any(reference.startswith(CONTENT) for reference in references):
                    return
                asked |= {self._by_name.match(reference, split) for reference in references}
        except PipelineError:  # a split cannot be read, or only contents can tell names apart
            return
        if 2 * len(asked) < len(self.files):
            self.files = {name: source for name, source in self.files.items() if name in asked}

    def identify(self, earlier: Mapping[str, Entry], rules: int = PIXEL_RULES) -> None:
        """Learn the pictures' contents. Files that `earlier` knows, unchanged, are not read."""
        origin = printable(self._root)
        by_path = {_path(name, entry.origin): entry for name, entry in earlier.items()}
        known = {
            name: by_path[path] for name in self.files if (path := _path(name, origin)) in by_path
        }
        seen, failed = identify(self.files, known, rules, self._scanned)
        failed += self.listing().failed
        self.index = {name: Entry(one.key, origin, one.stamp) for name, one in seen.items()}
        self.index |= {name: Entry(name, origin, "") for name, _ in failed}
        self.images = list(seen)
        self.reject(failed)

    def reject(self, failed: Collection[Failure]) -> None:
        """Questions that ask about these pictures are then refused with the reason."""
        self._reasons |= dict(failed)
        self.images = [name for name in self.images if name not in self._reasons]

    @cached_property
    def matcher(self) -> ImageMatcher:
        return ImageMatcher(self.index)

    def check_current(self, names: Iterable[str]) -> None:
        """They have just been read."""

    def why_lacking(self) -> str:
        reasons = examples([f"{name} ({reason})" for name, reason in self._reasons.items()])
        return (
            f"These cannot be used: {reasons}. Replace them, or leave their questions out with "
            "--skip-missing."
        )


def _path(name: str, origin: str) -> str:
    return f"{origin.replace(os.sep, '/').rstrip('/')}/{name}"
