"""A job's rows and answers, on disk: so memory stays flat, and a kill loses a second's work.

An answer is kept under a hash of all that decides it, so none is reused once the run, the picture
or the question has changed.
"""

import glob
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import PipelineError
from pipeline.inference.arguments import Question
from pipeline.inference.replies import Outcome
from pipeline.system.files import PARTIAL, second_writer

SAVE_SECONDS = 1.0
TABLES = """
PRAGMA locking_mode = EXCLUSIVE;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS outcomes (
    key BLOB PRIMARY KEY, prediction TEXT, confidence REAL, runner_up TEXT, error TEXT,
    unfamiliar TEXT, unscored INT
) WITHOUT ROWID;
DELETE FROM outcomes WHERE error IS NOT NULL;
CREATE TEMP TABLE asked (key BLOB, picture INT, question TEXT, choices TEXT, error TEXT);
COMMIT;
"""


class Task(NamedTuple):
    key: bytes
    picture: int
    question: Question


class Journal:
    def __init__(self, connection: sqlite3.Connection, reading: sqlite3.Cursor) -> None:
        """An unfinished query would keep the file locked, so the long ones use `reading`."""
        self._connection, self._reading, self._saved = connection, reading, time.monotonic()

    def plan(self, rows: Iterable[Task | str]) -> tuple[list[int], int]:
        """Take each row's question, or its error. Return the pictures and the number of questions
        that are still to do."""
        records = (
            (None, None, None, None, row)
            if isinstance(row, str)
            else (row.key, row.picture, row.question.text, json.dumps(row.question.choices), None)
            for row in rows
        )
        execute = self._connection.execute
        self._connection.executemany("INSERT INTO asked VALUES (?, ?, ?, ?, ?)", records)
        execute(
            "CREATE TEMP TABLE waiting AS SELECT key, picture, question, choices FROM asked "
            "WHERE error IS NULL AND key NOT IN (SELECT key FROM outcomes) "
            "GROUP BY key ORDER BY picture, min(rowid)"
        )
        counts = execute("SELECT picture, count(*) FROM waiting GROUP BY 1 ORDER BY 1").fetchall()
        return [picture for picture, _ in counts], sum(count for _, count in counts)

    def kept(self) -> int:
        """How many rows were answered before."""
        query = "SELECT count(*) FROM asked JOIN outcomes USING (key)"
        return int(self._connection.execute(query).fetchone()[0])

    def waiting(self) -> Iterator[Iterator[tuple[bytes, Question]]]:
        """Each picture's questions in turn, with their keys."""
        for _, rows in groupby(self._reading.execute("SELECT * FROM waiting"), lambda row: row[1]):
            yield ((key, Question(text, json.loads(choices))) for key, _, text, choices in rows)

    def add(self, key: bytes, outcome: Outcome, unscored: bool) -> None:
        """`unscored` is whether one of the choices could not be considered."""
        record = (key, *outcome, unscored)
        self._connection.execute("REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?, ?, ?)", record)
        if time.monotonic() - self._saved >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._connection.commit()
        self._saved = time.monotonic()

    def outcomes(self) -> Iterator[tuple[Outcome, bool]]:
        """For each row, in order."""
        query = (
            "SELECT prediction, confidence, runner_up, coalesce(asked.error, outcomes.error), "
            "coalesce(unfamiliar, ''), unscored "
            "FROM asked LEFT JOIN outcomes USING (key) ORDER BY asked.rowid"
        )
        return ((Outcome(*row[:-1]), bool(row[-1])) for row in self._reading.execute(query))


@contextmanager
def journal_for(output: Path) -> Iterator[Journal]:
    """It lies hidden beside the output until the job is done, and is the job's lock too."""
    output.parent.mkdir(parents=True, exist_ok=True)
    path, is_needed = output.with_name(f".{output.name}.progress"), True
    try:
        with closing(_opened(path)) as connection, closing(connection.cursor()) as reading:
            for leftover in output.parent.glob(f".{glob.escape(output.name)}.*{PARTIAL}"):
                leftover.unlink()
            try:
                yield Journal(connection, reading)
                is_needed = False
            finally:
                connection.commit()
                is_needed &= bool(connection.execute("SELECT 1 FROM outcomes LIMIT 1").fetchall())
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise second_writer(output) from None
        raise PipelineError(
            f"Cannot keep the job's progress in {path} ({error}). Check that the folder can be "
            "written and the disk has room. If the file is damaged, remove it."
        ) from None
    finally:
        if not is_needed:
            with suppress(OSError):
                path.unlink()


def _opened(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0)
    try:
        connection.executescript(TABLES)
    except sqlite3.DatabaseError as error:
        connection.close()
        if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        path.unlink()
        return _opened(path)
    return connection
