"""A store on S3, or on any server with its interface and conditional writes."""

import hashlib
import os
import posixpath
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError
from pipeline.store.folder import Listed
from pipeline.store.s3_client import ConflictError, Connection
from pipeline.system.console import say
from pipeline.system.files import LOCK, second_writer

LEASE_SECONDS, RENEW_SECONDS = 30, 3


class S3Folder:
    local: Path | None = None

    def __init__(self, address: str, answered: bool = False) -> None:
        self.absolute = address.rstrip("/")
        self._bucket, _, path = self.absolute.removeprefix("s3://").partition("/")
        self._prefix = (posixpath.normpath(f"/{path}") + "/").lstrip("/")
        self._connections = {os.getpid(): Connection(self.absolute, answered)}
        self._lease: str | None = None  # the ETag of our lock object
        self._renewed = 0.0  # by the wall clock, which also runs while the machine sleeps
        self._owner, self._renewing = uuid.uuid4().hex, threading.Lock()

    def __str__(self) -> str:
        return self.absolute

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Folder, (self.absolute, self._connection.answered)

    @property
    def _connection(self) -> Connection:
        """A forked child must not talk through its parent's sockets."""
        process = os.getpid()
        return self._connections.get(process) or self._connections.setdefault(
            process, Connection(self.absolute, answered=True)
        )

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _get(self, name: str) -> dict[str, Any]:
        def request(client: Any) -> dict[str, Any]:
            response = client.get_object(**self._object(name))
            return response | {"Body": response["Body"].read()}

        return self._connection.with_retries(request)

    def read(self, name: str) -> bytes:
        return self._get(name)["Body"]

    def read_range(self, name: str, start: int, length: int) -> bytes:
        return self._connection.read_range(self._bucket, self._prefix + name, start, length)

    def write(self, name: str, content: bytes) -> None:
        self._fenced(lambda client: client.put_object(**self._object(name), Body=content))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fenced(lambda client: client.delete_object(**self._object(name)))

    def listing(self, subfolder: str = "") -> dict[str, Listed]:
        prefix = self._prefix + (f"{subfolder}/" if subfolder else "")
        where = {"Bucket": self._bucket, "Prefix": prefix, "Delimiter": "/"}
        pages = self._connection.with_retries(
            lambda client: list(client.get_paginator("list_objects_v2").paginate(**where))
        )
        found: dict[str, Listed] = {}
        for page in pages:
            for item in page.get("Contents", []):
                found[item["Key"]] = Listed(item["Size"], item["LastModified"].timestamp())
            found |= {item["Prefix"][:-1]: Listed(0, 0) for item in page.get("CommonPrefixes", [])}
        return {key.removeprefix(self._prefix): n for key, n in found.items() if key != prefix}

    def digest(self, name: str) -> str:
        return hashlib.sha256(self.read(name)).hexdigest()

    def free_bytes(self) -> int | None:
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A lease: an object that its holder keeps rewriting, and others may take once old."""
        self._acquire()
        done = threading.Event()

        def keep() -> None:
            with suppress(PipelineError):  # a later write raises it again, where it is seen
                while not done.wait(RENEW_SECONDS):
                    self._renew(older_than=RENEW_SECONDS / 2)

        keeper = threading.Thread(target=keep, daemon=True)
        keeper.start()
        try:
            yield
        finally:
            done.set()
            keeper.join()
            with suppress(PipelineError):
                self.delete(LOCK)
            self._lease = None

    def _fenced(self, change: Callable[[Any], object]) -> None:
        """Each attempt starts early in a lease, so a writer that lost it changes nothing more.

        Renewing for every write would exceed the one write a second that some services allow a key.
        """

        def attempt(client: Any) -> None:
            self._renew(older_than=2 * RENEW_SECONDS)
            change(client)

        self._connection.with_retries(attempt)

    def _renew(self, older_than: float) -> None:
        with self._renewing:
            if self._lease is not None and abs(time.time() - self._renewed) > older_than:
                self._claim(IfMatch=self._lease)

    def _claim(self, **condition: str) -> None:
        def request(client: Any) -> tuple[str, float]:
            sent, content = time.time(), f"{self._owner} {time.time_ns()}".encode()
            return client.put_object(**self._object(LOCK), Body=content, **condition)["ETag"], sent

        try:
            self._lease, self._renewed = self._connection.with_retries(request)
        except ConflictError, FileNotFoundError:
            self._renewed = 0
            # Our own write may have landed though its answer was lost, and may be old by now.
            with suppress(FileNotFoundError):
                held = self._get(LOCK)
                ours = held["Body"].startswith(self._owner.encode())
                if ours and held["ETag"] != condition.get("IfMatch"):
                    return self._claim(IfMatch=held["ETag"])
            raise second_writer(self) from None

    def _acquire(self) -> None:
        first = None
        while True:
            try:
                held = self._get(LOCK)
            except FileNotFoundError:
                return self._claim(IfNoneMatch="*")
            now = parsedate_to_datetime(held["ResponseMetadata"]["HTTPHeaders"]["date"])
            age = now - held["LastModified"]  # by the server's clock
            if age.total_seconds() > LEASE_SECONDS:
                return self._claim(IfMatch=held["ETag"])
            if first is None:
                say(
                    f"{self} is locked. Waiting up to {LEASE_SECONDS} s to see if its writer lives."
                )
                first = held["ETag"]
            elif held["ETag"] != first:
                raise second_writer(self)
            time.sleep(RENEW_SECONDS / 3)
