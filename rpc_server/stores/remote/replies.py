"""Parse the head of an HTTP reply, from a web server or from S3."""

import errno
import math
import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus

from rpc_server.stores.remote.retries import Failure
from rpc_server.stores.remote.source import SETTLED_S, Version

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.IGNORECASE)


def _seconds(date: str) -> float | None:
    try:
        return parsedate_to_datetime(date).timestamp()
    except ValueError:
        return None


def version_of(headers: Mapping[str, str], size: int | None) -> Version:
    """Return the version that a reply's headers give. Their names are looked up in lower case."""
    etag, modified = headers.get("etag", ""), headers.get("last-modified", "")
    modified_s, now_s = _seconds(modified), _seconds(headers.get("date", ""))
    wait_s = math.inf if modified_s is None or now_s is None else modified_s + SETTLED_S - now_s
    is_timestamp = modified_s is not None and etag.startswith(f'"{int(modified_s):x}-')  # As nginx makes them.
    is_strong = bool(etag) and not etag.startswith("W/") and not is_timestamp
    return Version(size, etag.removeprefix("W/") or modified, is_strong or wait_s <= 0, wait_s)


def contents_of(status: int, headers: Mapping[str, str]) -> tuple[Version, int]:
    """Return the version of a successful reply's body, and the offset at which the body begins."""
    length = int(headers["content-length"]) if "content-length" in headers else None
    if status == HTTPStatus.OK and "content-range" not in headers:
        return version_of(headers, length), 0
    found = _CONTENT_RANGE.fullmatch(headers.get("content-range", "").strip())
    if found is None:
        raise Failure(errno.EIO, f"a reply with the status {status} does not say which bytes it has")
    start, end = int(found[1]), int(found[2]) + 1
    if length not in (None, end - start):
        raise Failure(errno.EIO, "a reply's Content-Length and Content-Range disagree", is_transient=True)
    return version_of(headers, None if found[3] == "*" else int(found[3])), start
