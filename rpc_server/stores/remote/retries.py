"""Tell transient failures from permanent ones, and retry the first kind until the mount's timeout draws near.

A library's message may quote a URL or a header, and so a credential. None is passed on: a cause is told by its type
and its HTTP status alone.
"""

import asyncio
import errno
import logging
import os
import random
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

Result = TypeVar("Result")

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0
_RETRY_SHARE = 2 / 3  # Of the timeout. The rest is for the requests that were queued behind.
_SILENCE_SHARE = 1 / 4
_DOWN_S = 1.0
_WARN_EVERY_S = 10.0

_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT, 414: errno.ENAMETOOLONG}
_BY_STATUS |= {416: errno.ESTALE}  # We ask only for bytes that the object had.
_TRANSIENT_STATUSES = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS
_BY_TYPE = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    MemoryError: errno.ENOMEM,
}
_PERMANENT = ssl.SSLCertVerificationError, ImportError, TypeError, ValueError, LookupError, NotImplementedError
_SAFE_WORDS = re.compile(r"unexpected keyword argument '\w+'|Protocol not known: [\w+.-]+$")
_SELF_EXPLANATORY = errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ESTALE  # These need no warning.

_log = logging.getLogger(__name__)


class Failure(OSError):
    """An error of the remote, whose message holds no credential."""

    def __init__(self, code: int, cause: str, *, is_transient: bool = False, pause_s: float = 0) -> None:
        super().__init__(code, cause)
        self.code = code
        self.is_transient = is_transient
        self.pause_s = pause_s  # The least that the server asks for.


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reply_of(error: BaseException) -> tuple[int, Any] | None:
    """Return an error's HTTP status and headers, wherever botocore, aiohttp, requests or a cloud's library has them."""
    reply = getattr(error, "response", None)
    if isinstance(reply, dict) and "HTTPStatusCode" in (about := reply.get("ResponseMetadata", {})):
        return about["HTTPStatusCode"], about.get("HTTPHeaders")
    for owner, name in ((error, "status"), (error, "status_code"), (reply, "status_code"), (error, "code")):
        if isinstance(status := getattr(owner, name, None), int):
            return (status, getattr(owner, "headers", None)) if 300 <= status < 600 else None
    return (403, None) if isinstance(error, OSError) and str(error).startswith("Forbidden: ") else None  # gcsfs.


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    causes, name = list(_causes(error)), type(error).__name__
    if any(type(cause).__module__ == "aiohttp.http_exceptions" for cause in causes):  # Their "400" is no server's.
        return Failure(errno.EIO, "a reply was cut short or garbled", is_transient=True)
    for status, headers in filter(None, map(_reply_of, causes)):
        code = _BY_STATUS.get(status, errno.EACCES if isinstance(error, PermissionError) else errno.EIO)
        pause = str((headers or {}).get("retry-after", ""))
        is_transient, pause_s = status >= 500 or status in _TRANSIENT_STATUSES, int(pause) if pause.isdecimal() else 0
        return Failure(code, f"HTTP status {status}", is_transient=is_transient, pause_s=pause_s)
    for kind, code in _BY_TYPE.items():
        if isinstance(error, kind):
            return Failure(code, os.strerror(code))
    if name.endswith("CredentialsError"):
        return Failure(errno.EACCES, f"{name}; give storage_options the credentials, or anon=True")
    if isinstance(error, ImportError):
        return Failure(errno.ENOPKG, str(error))
    words = _SAFE_WORDS.search(str(error))
    is_transient = not any(isinstance(cause, _PERMANENT) for cause in causes)
    return Failure(errno.EIO, words[0] if words else name, is_transient=is_transient)


class Attempt:
    """One try of a request. It times out after a silence, and does not count as failed if it `has_advanced`."""

    def __init__(self, silence_s: float) -> None:
        self.timer = asyncio.timeout(silence_s)
        self.has_advanced = False
        self._silence_s = silence_s

    def reset_timer(self) -> None:
        now_s = asyncio.get_running_loop().time()
        if (self.timer.when() or 0) - now_s < 0.9 * self._silence_s and not self.timer.expired():
            self.timer.reschedule(now_s + self._silence_s)


class Retries:
    """The retry policy of one store.

    A kernel that ignores errors would wait out each of its reads in turn. So once a request has been given up, others
    get one try each, until one is answered or a second passes without any. And a remote that is only silent is waited
    for past the timeout, which fails the mount as a stalled disk would, and so ends all later calls at once.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._down_until_s = 0.0
        self._warned_s: dict[int, float] = {}

    async def run(self, path: bytes, work: Callable[[Attempt], Awaitable[Result]]) -> Result:
        """Await `work` until it succeeds, and return its result. Raise Failure on giving up."""
        since_s, pause_s, silence_s = time.monotonic(), _FIRST_PAUSE_S, self._timeout_s * _SILENCE_SHARE
        while True:
            attempt = Attempt(silence_s)
            try:
                async with attempt.timer:
                    result = await work(attempt)
            except Exception as error:
                failure = as_failure(error)
            else:
                self._down_until_s = 0
                return result
            now_s = time.monotonic()
            if attempt.has_advanced or not failure.is_transient:
                self._down_until_s, since_s, pause_s = 0, now_s, _FIRST_PAUSE_S
            if attempt.timer.expired() and now_s - since_s < self._timeout_s:
                self.warn(path, errno.ETIMEDOUT, f"no answer for {silence_s:g} s; trying again")
                silence_s *= 2
                continue
            wait_s = 0 if attempt.has_advanced else random.uniform(pause_s / 2, pause_s)
            wait_s, pause_s = max(wait_s, failure.pause_s), min(2 * pause_s, _LONGEST_PAUSE_S)
            if not failure.is_transient:
                break
            if now_s < self._down_until_s or now_s + wait_s - since_s > self._timeout_s * _RETRY_SHARE:
                self._down_until_s = now_s + _DOWN_S
                break
            await asyncio.sleep(wait_s)
        if failure.code not in _SELF_EXPLANATORY:
            self.warn(path, failure.code, failure.strerror)
        raise failure from None

    def warn(self, path: bytes, code: int, cause: str | None) -> None:
        """Log a failure's cause, since a kernel gets only an errno. Each errno is logged once in _WARN_EVERY_S."""
        if time.monotonic() >= self._warned_s.get(code, -_WARN_EVERY_S) + _WARN_EVERY_S:
            self._warned_s[code] = time.monotonic()
            _log.warning("gpufs: reading %r from the remote: %s", os.fsdecode(path) or ".", cause)
