"""A saved file as blocks of UTF-8 that end where its lines or records do, so that its size does not matter."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import webencodings

from fleethealth.schemas.errors import BadInput

OnRead = Callable[[int], object] | None  # is told of each further number of bytes read, as they are on disk

MAX_RECORD_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 18
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,20}[mK]")
_UNPACKERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}
_OTHER_FORMATS = {
    re.compile(b"LPKSHHRH"): "a binary journal; save it with `journalctl -o json --file`",
    re.compile(rb'\s*\[\s*\{[^}]*"(?:_+[A-Z_]+|MESSAGE)" ?:'): "a journal as one array; split it with `jq -c '.[]'`",
    re.compile(rb"PK\x03\x04|\x28\xb5\x2f\xfd|.{257}ustar[ \0]", re.DOTALL): "an archive; unpack it first",
}


def read_chunks(path: Path, on_read: OnRead = None) -> Generator[bytes, None, None]:
    """Unpacked, and as UTF-8. The path `-` is standard input."""
    try:
        with ExitStack() as files:
            file = stored = standard_input() if str(path) == "-" else files.enter_context(path.open("rb"))
            for magic, unpack in _UNPACKERS.items():
                if file.peek(8).startswith(magic):
                    file = files.enter_context(io.BufferedReader(unpack(file), _CHUNK_BYTES))
            for signature, what in _OTHER_FORMATS.items():
                if signature.match(file.peek(512)):
                    raise BadInput(f"{path} is {what}")
            chunks: Iterator[bytes] = iter(partial(file.read1, _CHUNK_BYTES), b"")
            if on_read:
                chunks = _told(chunks, stored, on_read)
            # A log is too large to decode whole, so it is taken for UTF-8 unless a BOM says otherwise.
            if file.peek(2).startswith((b"\xff\xfe", b"\xfe\xff", b"\xef\xbb")):
                chunks = (str(text).encode() for text in webencodings.iter_decode(chunks, "utf-8")[0])
            first = next(chunks, b"")
            ends_lines_with_cr = b"\r" in first and b"\n" not in first
            for chunk in chain([first], chunks):
                yield chunk.replace(b"\r", b"\n") if ends_lines_with_cr else chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _told(chunks: Iterable[bytes], stored: io.BufferedReader, on_read: Callable[[int], object]) -> Iterator[bytes]:
    told = 0
    for chunk in chunks:
        position = stored.tell() if stored.seekable() else told + len(chunk)
        on_read(position - told)
        told = position
        yield chunk


def standard_input() -> io.BufferedReader:
    return cast(io.BufferedReader, sys.stdin.buffer)


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chain(chunks, [b"\n"]):
        # A crash leaves a run of zeros in a log, and the next line follows straight on.
        chunk = chunk.replace(b"\0", b"") if b"\0" in chunk else chunk
        block, newline, rest = (rest + chunk).rpartition(b"\n")
        rest = rest[:MAX_RECORD_BYTES]
        yield cleaned(block + newline)


def whole_records(chunks: Iterable[bytes], separator: bytes) -> Iterator[bytes]:
    """Each record begins with the separator. Of one that is too long, only the two ends are kept."""
    rest = b"\n"
    for chunk in chunks:
        block = rest + chunk
        cut = max(block.rfind(separator), 0)
        yield block[:cut]
        rest = block[cut:]
        if len(rest) > 2 * MAX_RECORD_BYTES:
            rest = rest[:MAX_RECORD_BYTES] + rest[-MAX_RECORD_BYTES:]
    yield rest


def cleaned(text: bytes) -> bytes:
    """Without a terminal's colours, or the no-break spaces that come with text pasted from a page."""
    text = text.replace(b"\xc2\xa0", b" ") if b"\xc2" in text else text
    return _COLOUR.sub(b"", text) if b"\x1b" in text else text
