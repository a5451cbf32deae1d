"""The rows to answer, and the picture that each one means. Both are found as `eval` finds them."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from pipeline.data.options import DataOptions, is_own_file
from pipeline.data.pictures import Folders
from pipeline.errors import PipelineError, examples
from pipeline.pictures.listing import Listing
from pipeline.questions.answers import answer_class
from pipeline.questions.choices import EARLIER
from pipeline.questions.matching import CONTENT
from pipeline.questions.rows import Row, Rows
from pipeline.runs.folder import Saved
from pipeline.system.console import say, silenced


class Table:
    """A user's own rows."""

    def __init__(self, run: Saved, options: DataOptions, pictures: Folders) -> None:
        with silenced():
            found = options.find(run)
        if not found.named and len(found.sources) > 1:
            paths = examples([source.path for source in found.sources])
            raise PipelineError(f"{options.data} has several tables: {paths}. Give --data one.")
        source = found.named or found.sources[0]
        if found.remembered == EARLIER and not is_own_file(run, source.path):
            found = found.read_afresh()
        self._rows, self._pictures = Rows.of(found, source), pictures
        self._split, self._split_values = source.split, found.split_values
        self._homes = [found.homes[found.sources.index(source)], *found.homes]
        self.path: Path | None = source.path
        self.names, self.has_answers = self._rows.names, "answer" in found.fields(source)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def picture(self, row: Row) -> str:
        """The row's split decides between train/1.png and test/1.png."""
        split = self._split_values.get(answer_class(row.split), row.split) or self._split
        if (name := self._pictures.match(row.image, split, self._homes)) in self._pictures.files:
            return str(name)
        if row.image.startswith(CONTENT):
            raise PipelineError("The picture is inside the table. Give --images the table's file.")
        raise PipelineError(f"There is no picture '{row.image[:200]}' under {self._pictures.path}.")


class EveryPicture:
    """The same questions on each picture of a folder."""

    path, has_answers = None, False

    def __init__(self, listing: Listing, questions: Sequence[str]) -> None:
        self.names, self._questions = ["image", "question"], questions
        if note := listing.note():
            say(note)
        self._pictures = dict.fromkeys(listing.files, None) | dict(listing.failed)

    def __len__(self) -> int:
        return len(self._pictures) * len(self._questions)

    def __iter__(self) -> Iterator[Row]:
        for number, (name, text) in enumerate(product(self._pictures, self._questions), 1):
            yield Row(
                number, {"image": name, "question": text}, name, text, [], self._pictures[name]
            )

    def picture(self, row: Row) -> str:
        return row.image
