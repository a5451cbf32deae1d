"""The short hashes that stores and runs record: the first 128 bits of SHA-256."""

import hashlib
import json
from typing import Any


def content_key(content: bytes) -> str:
    """What a store keys its rows by."""
    return hashlib.sha256(content).hexdigest()[:32]


def json_hash(value: Any) -> str:
    """Of the values, however their JSON is laid out."""
    return content_key(json.dumps(value, sort_keys=True).encode())
