"""A store in an S3 bucket, whose head record is swapped by conditional writes."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from fleethealth.infra.checkpoint_store.backend import CHUNK_BYTES, Append, Versioned
from fleethealth.schemas.errors import BadInput, Unavailable

if TYPE_CHECKING:
    from obstore import PutMode

_URL = re.compile(r"s3://([A-Za-z0-9._-]+)(?:/([^?#]*))?", re.IGNORECASE)
_MAX_PARTS = 9000  # S3 takes 10,000
_PARTS_AT_ONCE = 4
_STREAM_PART_BYTES = 32 << 20  # so a stream of unknown size may reach 312 GiB
_RETRIES = {"max_retries": 4, "retry_timeout": timedelta(seconds=30)}


class S3Backend:
    _first_user_pid: int | None = None

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        found = _URL.fullmatch(url)
        if not found:  # not shown, since it may hold a password
            raise BadInput("checkpoint store: expected s3://bucket/prefix, with no credentials or query in it")
        self._url = url
        self._conditions_proven = False
        # Two clients, so that a hung request for the head is given up long before one that carries data.
        self._heads = _client(found[1], found[2], options, timeout_seconds=10)
        self._data = _client(found[1], found[2], options, timeout_seconds=300)

    def read_head(self, key: str) -> Versioned | None:
        with suppress(FileNotFoundError), self._reported(may_be_absent=True):
            result = obstore.get(self._heads, f"{key}.json")
            if not (e_tag := result.meta["e_tag"]):
                raise BadInput(f"the server of {self._url} gives no ETag, so it cannot fence a job")
            return Versioned(bytes(result.bytes()), e_tag)
        return None

    def swap_head(self, key: str, body: bytes, version: str | None) -> bool:
        with self._reported():
            if not self._conditions_proven:
                self._prove_conditions()
            return self._put_if(f"{key}.json", body, {"e_tag": version} if version else "create")

    def write(self, key: str, chunks: Iterable[bytes], size_bytes: int) -> None:
        with self._reported():
            if size_bytes <= CHUNK_BYTES:
                obstore.put(self._data, key, b"".join(chunks), use_multipart=False)
            else:
                part_bytes = max(CHUNK_BYTES, size_bytes // _MAX_PARTS)
                obstore.put(self._data, key, iter(chunks), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

    @contextmanager
    def create(self, key: str) -> Iterator[Append]:
        with self._reported():
            file = obstore.open_writer(self._data, key, buffer_size=_STREAM_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)

        def append(chunk: memoryview) -> None:
            with self._reported():
                file.write(bytes(chunk))  # a copy, since the caller may reuse its buffer while the part is on its way

        yield append
        with self._reported():
            file.close()

    def read_range(self, key: str, start: int, end: int) -> bytes:
        with self._reported(may_be_absent=True):
            return bytes(obstore.get_range(self._data, key, start=start, end=end))

    def read(self, key: str) -> Iterator[bytes]:
        # A request for each chunk: no timeout then depends on the file's size, and a retry repeats little.
        with self._reported(may_be_absent=True):
            size_bytes = obstore.head(self._heads, key)["size"]
            for start in range(0, size_bytes, CHUNK_BYTES):
                yield bytes(obstore.get_range(self._data, key, start=start, end=min(start + CHUNK_BYTES, size_bytes)))

    def folders(self, key: str) -> set[str]:
        # From the objects, since some servers go on listing a prefix that has been emptied.
        with self._reported():
            return {path.removeprefix(f"{key}/").partition("/")[0] for path in self._paths(key)}

    def delete_folder(self, key: str) -> None:
        with self._reported():
            if paths := list(self._paths(key)):
                obstore.delete(self._data, paths)

    def _paths(self, key: str) -> Iterator[str]:
        return (found["path"] for batch in obstore.list(self._data, key) for found in batch)

    def _put_if(self, key: str, body: bytes, mode: "PutMode") -> bool:
        try:
            obstore.put(self._heads, key, body, mode=mode)
        except (AlreadyExistsError, PreconditionError):
            return False
        return True

    def _prove_conditions(self) -> None:
        """A server that ignores a condition answers 200, and would let a fenced writer through."""
        key = f"_probes/{uuid.uuid4().hex}"
        obstore.put(self._heads, key, b"probe")
        try:
            must_fail: dict[str, PutMode] = {"If-None-Match": "create", "If-Match": {"e_tag": f'"{"0" * 32}"'}}
            for header, mode in must_fail.items():
                if self._put_if(key, b"probe", mode):
                    raise BadInput(f"the server of {self._url} ignores {header} on writes, so it cannot fence a job")
        finally:
            with suppress(BaseError, OSError):
                obstore.delete(self._heads, key)
        self._conditions_proven = True

    @contextmanager
    def _reported(self, *, may_be_absent: bool = False) -> Iterator[None]:
        # obstore's threads do not survive a fork: a request from the child hangs, and so does the parent's next.
        S3Backend._first_user_pid = S3Backend._first_user_pid or os.getpid()
        if S3Backend._first_user_pid != os.getpid():
            raise BadInput(
                f"{self._url} cannot be used after a fork from a process that used S3; use a thread or spawn"
            )
        try:
            yield
        except (BaseError, OSError, NotImplementedError) as error:
            # A mistyped bucket must not look like a job with no checkpoint.
            if may_be_absent and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                raise
            raise Unavailable(f"the checkpoint store {self._url} cannot be used: {_summary(error)}") from None


def _client(bucket: str, prefix: str | None, options: dict[str, Any], timeout_seconds: int) -> S3Store:
    client_options: dict[str, Any] = {"timeout": timedelta(seconds=timeout_seconds)}
    from_environment = (os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    endpoint = options.get("endpoint") or options.get("endpoint_url") or next(filter(None, from_environment), "")
    if endpoint and not re.fullmatch(r"https?://[!-~]+", str(endpoint)):
        raise BadInput("checkpoint store: the S3 endpoint must be an http:// or https:// URL")
    if str(endpoint).startswith("http://"):
        client_options["allow_http"] = True
    try:
        client_options |= options.get("client_options") or {}
        settings: dict[str, Any] = {"retry_config": _RETRIES, **options, "client_options": client_options}
        return S3Store(bucket, prefix=(prefix or "").strip("/") or None, **settings)
    except (BaseError, TypeError, ValueError) as error:
        raise BadInput(f"checkpoint store: the S3 prefix or options cannot be used: {_summary(error)}") from None


def _summary(error: Exception) -> str:
    """Without the server's answer, which can echo a key id or a session token."""
    text = str(error)
    first_line = re.sub(r"//[^/\s]*@", "//", re.split("[\n<]", text, maxsplit=1)[0]).rstrip(": ")
    code = re.search(r"<Code>(\w+)</Code>", text)
    return f"{first_line} ({code[1]})" if code else first_line
