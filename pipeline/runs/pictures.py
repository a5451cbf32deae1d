"""The pictures that questions are matched with: a store's, or those that lie in some folders."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from pipeline.questions.matching import ImageMatcher
from pipeline.store.origins import Entry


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
