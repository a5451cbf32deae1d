"""A store on S3, or on any server with its interface and conditional writes."""

import hashlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from pipeline.errors import PipelineError
from pipeline.store.folder import Listed
from pipeline.system.console import say
from pipeline.system.files import LOCK, second_writer

Result = TypeVar("Result")

LEASE_SECONDS, RENEW_SECONDS = 30, 3
OUTAGE_SECONDS = 120  # how long a server that has answered before may stay away
BROKEN_OFF = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)


class _ConflictError(Exception):
    """A conditional write found the object other than expected."""


class S3Folder:
    local: Path | None = None

    def __init__(self, address: str) -> None:
        self.absolute = address.rstrip("/")
        self._bucket, _, path = self.absolute.removeprefix("s3://").partition("/")
        self._prefix = f"{path}/" if path else ""
        # Most servers other than Amazon's do not take the newer optional checksums.
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=10,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self._answered = False
        self._client = self._patiently(lambda: boto3.session.Session().client("s3", config=config))
        self._answered = False
        self._lease: str | None = None  # the ETag of our lock object
        self._owner, self._renewing = uuid.uuid4().hex, threading.Lock()

    def __str__(self) -> str:
        return self.absolute

    def _patiently(self, request: Callable[[], Result]) -> Result:
        """Make a request, riding out a restart of the server."""
        began = time.monotonic()
        for attempt in count():
            try:
                result = request()
                self._answered = True
                return result
            except exceptions.ClientError as error:
                self._answered = True
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if error.response["Error"].get("Code") == "NoSuchKey":
                    raise FileNotFoundError(self.absolute) from error
                if status in (409, 412):
                    raise _ConflictError from error
                problem: Exception = error
                passing = status >= 500 or status == 429
            except (exceptions.BotoCoreError, ValueError) as error:
                problem, passing = error, isinstance(error, BROKEN_OFF)
            if not passing or time.monotonic() - began > (OUTAGE_SECONDS if self._answered else 2):
                break
            time.sleep(min(3, 0.1 * 2**attempt))
        raise PipelineError(
            f"Cannot use {self}: {problem}. Check the bucket, the credentials (AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY) and, for a server other than Amazon's, AWS_ENDPOINT_URL."
        ) from problem

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _get(self, name: str) -> dict[str, Any]:
        def request() -> dict[str, Any]:
            response = self._client.get_object(**self._object(name))
            return response | {"Body": response["Body"].read()}

        return self._patiently(request)

    def _put(self, name: str, content: bytes, **condition: str) -> str:
        put, target = self._client.put_object, self._object(name)
        return self._patiently(lambda: put(**target, Body=content, **condition))["ETag"]

    def read(self, name: str) -> bytes:
        return self._get(name)["Body"]

    def write(self, name: str, content: bytes) -> None:
        self._renew()
        self._put(name, content)

    def delete(self, name: str) -> None:
        self._renew()
        self._patiently(lambda: self._client.delete_object(**self._object(name)))

    def read_range(self, name: str, start: int, length: int) -> bytes:
        span = f"bytes={start}-{start + length - 1}"
        get, target = self._client.get_object, self._object(name)
        return self._patiently(lambda: get(**target, Range=span)["Body"].read())

    def listing(self, subfolder: str = "") -> dict[str, Listed]:
        prefix = self._prefix + (f"{subfolder}/" if subfolder else "")
        lister = self._client.get_paginator("list_objects_v2")
        where = {"Bucket": self._bucket, "Prefix": prefix, "Delimiter": "/"}
        found: dict[str, Listed] = {}
        for page in self._patiently(lambda: list(lister.paginate(**where))):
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
            with suppress(PipelineError):  # the next write raises it again, where it is seen
                while not done.wait(RENEW_SECONDS):
                    self._renew()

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

    def _claim(self, **condition: str) -> None:
        try:
            self._lease = self._put(LOCK, f"{self._owner} {time.time_ns()}".encode(), **condition)
        except (_ConflictError, FileNotFoundError):
            # Our own write may have landed though its answer was lost.
            with suppress(FileNotFoundError):
                if (held := self._get(LOCK))["Body"].startswith(self._owner.encode()):
                    self._lease = held["ETag"]
                    return
            raise second_writer(self) from None

    def _acquire(self) -> None:
        first = None
        while True:
            try:
                held = self._get(LOCK)
            except FileNotFoundError:
                return self._claim(IfNoneMatch="*")
            now = parsedate_to_datetime(held["ResponseMetadata"]["HTTPHeaders"]["date"])
            if (
                now - held["LastModified"]
            ).total_seconds() > LEASE_SECONDS:  # by the server's clock
                return self._claim(IfMatch=held["ETag"])
            if first is None:
                say(
                    f"{self} is locked. Waiting up to {LEASE_SECONDS} s to see if its writer lives."
                )
                first = held["ETag"]
            elif held["ETag"] != first:
                raise second_writer(self)
            time.sleep(RENEW_SECONDS / 3)

    def _renew(self) -> None:
        """Also the fence before each write: a writer that lost its lease changes nothing more."""
        with self._renewing:
            if self._lease is not None:
                self._claim(IfMatch=self._lease)
