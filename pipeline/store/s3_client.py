"""One process's connection to S3: boto3's client, with our retries and a quick way to read."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import boto3
from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest
from botocore.config import Config
from botocore.httpsession import URLLib3Session
from botocore.session import get_session
from botocore.utils import get_environ_proxies
from urllib3.exceptions import HTTPError

from pipeline.errors import PipelineError

CONNECT_SECONDS, ANSWER_SECONDS = 5, 15  # together, well within the writer's lease
FIRST_CONTACT_SECONDS = 2
OUTAGE_SECONDS = 120  # how long a server that has answered before may stay away
URL_SECONDS = 240  # how long a presigned address is used
CONNECTIONS = 64
BROKEN_OFF = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    HTTPError,
)
PASSING_STATUSES = (408, 409, 429, 500, 502, 503, 504, 507, 520, 521, 522, 524)
PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "SlowDown", "Throttling")
CREDENTIALS = "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE)"
RENEW = "Renew the credentials (for SSO, with `aws sso login`), and repeat the command."
ADVICE = {
    "expired": RENEW,
    "sso token": RENEW,
    "certificate": "For a private certificate authority, name its file in AWS_CA_BUNDLE.",
    "nosuchbucket": "Create the bucket, or check its name and AWS_ENDPOINT_URL.",
    "notimplemented": "The server must support conditional writes.",
    "region": "Set AWS_REGION to the bucket's region.",
    "denied": f"{CREDENTIALS}, and that they may list, read and write there.",
}


class ConflictError(Exception):
    """A conditional write found the object other than expected."""


class Connection:
    def __init__(self, address: str, answered: bool = False) -> None:
        self._address, self.answered = address, answered
        self._client: Any = None
        self._starting = threading.Lock()
        self._urls: dict[str, tuple[float, str]] = {}

    @property
    def client(self) -> Any:
        with self._starting:
            if self._client is None:
                config = Config(
                    signature_version="s3v4",
                    retries={"total_max_attempts": 1},
                    connect_timeout=CONNECT_SECONDS,
                    read_timeout=ANSWER_SECONDS,
                    max_pool_connections=CONNECTIONS,
                    # Most servers other than Amazon's do not take the newer optional checksums.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                )
                # Amazon's other tools read AWS_REGION, and boto3 only AWS_DEFAULT_REGION.
                core, region = get_session(), os.environ.get("AWS_REGION") or None
                client = boto3.Session(botocore_session=core).client("s3", region, config=config)
                self._http = URLLib3Session(
                    verify=core.get_config_variable("ca_bundle") or True,
                    proxies=get_environ_proxies(client.meta.endpoint_url),
                    timeout=(CONNECT_SECONDS, ANSWER_SECONDS),
                    max_pool_connections=CONNECTIONS,
                )
                self._client = client
            return self._client

    def with_retries[Result](self, request: Callable[[Any], Result]) -> Result:
        """Make a request with the client, riding out a restart of the server."""
        began = time.monotonic()
        for attempt in count():
            try:
                result = request(self.client)
                self.answered = True
                return result
            except exceptions.ClientError as error:
                self.answered = True
                status, code = _status(error.response), error.response.get("Error", {}).get("Code")
                if code == "NoSuchKey":
                    raise FileNotFoundError(self._address) from error
                if status == 412:
                    raise ConflictError from error
                problem: Exception = error
                passing = status in PASSING_STATUSES or code in PASSING_CODES
            except (exceptions.BotoCoreError, HTTPError, ValueError) as error:
                problem, passing = error, isinstance(error, BROKEN_OFF)
            patience = OUTAGE_SECONDS if self.answered else FIRST_CONTACT_SECONDS
            if not passing or time.monotonic() - began > patience:
                break
            time.sleep(min(3, 0.1 * 2**attempt))
        raise PipelineError(
            f"Cannot use {self._address}: {str(problem).rstrip('.')}. {self._advice(problem)}"
        ) from problem

    def _advice(self, problem: Exception) -> str:
        if isinstance(problem, BROKEN_OFF) and self.answered:
            return "The server cannot be reached. Repeat the command when it is back."
        text = str(problem).lower().replace(self._address.lower(), "")
        return next(
            (advice for sign, advice in ADVICE.items() if sign in text),
            f"{CREDENTIALS}, the bucket and, for a server other than Amazon's, AWS_ENDPOINT_URL.",
        )

    def read_range(self, bucket: str, key: str, start: int, length: int) -> bytes:
        """`get_object` takes twice as long as a request to a presigned address, which is kept.

        Whatever that does not answer goes the ordinary way, which retries and names the cause.
        """
        where, span = {"Bucket": bucket, "Key": key}, f"bytes={start}-{start + length - 1}"
        with suppress(exceptions.BotoCoreError, exceptions.ClientError, HTTPError):
            until, url = self._urls.get(key, (0, ""))
            if time.time() > until:
                url = self.client.generate_presigned_url("get_object", where, 2 * URL_SECONDS)
                self._urls[key] = time.time() + URL_SECONDS, url
            answer = self._http.send(AWSPreparedRequest("GET", url, {"Range": span}, None, False))
            if answer.status_code == 206 and len(answer.content) == length:
                return answer.content
        self._urls.pop(key, None)

        def request(client: Any) -> bytes:
            try:
                response = client.get_object(**where, Range=span)
            except exceptions.ClientError as error:
                if _status(error.response) == 416:  # past the end
                    return b""
                raise
            content = response["Body"].read()
            return content if _status(response) == 206 else content[start : start + length]

        return self.with_retries(request)


def _status(response: dict[str, Any]) -> int:
    return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
