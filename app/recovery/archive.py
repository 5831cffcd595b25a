"""The backup file: gzip over JSON lines, which are a header, the records, and an end with their count and digest.

The digest also shows a change that was packed again, which gzip's own checksum does not.
"""

import gzip
import hashlib
import os
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.faults import TimeMs

VERSION = 1
_MAX_LINE_BYTES = 8 << 20

TopicName = Literal["inventory", "hosts", "checkpoints", "liveness", "events"]


class Header(Struct, tag="fleethealth backup", tag_field="is"):
    version: int
    id: str
    taken_ms: TimeMs


class Record(Struct, tag="record", tag_field="is"):
    topic: TopicName
    key: bytes | None
    value: bytes | None  # as Kafka had it
    append_ms: TimeMs = 0  # kept only for events


class End(Struct, tag="end", tag_field="is"):
    records: int
    sha256: str  # of every line before this one


def write(path: Path, header: Header, records: Iterable[Record]) -> Counter[str]:
    """The file appears whole or not at all, and only its owner may read it. Returns the records of each topic."""
    counts, encode = Counter[str](), msgspec.json.Encoder().encode
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a plain file, and a backup would replace it")
    try:
        handle, partial_name = tempfile.mkstemp(".partial", f".{path.name}.", path.parent)
        try:
            with open(handle, "wb") as file:
                with gzip.GzipFile("", "wb", 6, file) as packed:
                    packed.write(line := encode(header) + b"\n")
                    digest = hashlib.sha256(line)
                    for record in records:
                        counts[record.topic] += 1
                        packed.write(line := encode(record) + b"\n")
                        digest.update(line)
                    packed.write(encode(End(counts.total(), digest.hexdigest())) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            Path(partial_name).replace(path)
        finally:
            Path(partial_name).unlink(missing_ok=True)
        _sync_folder(path.parent)
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from None
    return counts


class Archive:
    """Keeps the file open, so that what was checked is what is restored even if a new backup takes its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_count: int | None = None  # known once it has been read to its end
        try:
            self._file = gzip.GzipFile(path)
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        try:
            self.header = self._read_header()
        except BadInput:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each with its line's number. Raises BadInput, at the latest after the last."""
        lines, decode = enumerate(self._lines(), 1), msgspec.json.Decoder(Record | End).decode
        digest = hashlib.sha256(next(lines)[1])
        for number, line in lines:
            try:
                entry = decode(line)
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{self.path} is damaged at line {number}: {error}") from None
            if isinstance(entry, Record):
                digest.update(line)
                yield number, entry
            elif entry == End(number - 2, digest.hexdigest()) and next(lines, None) is None:
                self.record_count = entry.records
                return
            else:
                raise BadInput(f"{self.path} is damaged: its end, at line {number}, does not match its records")
        raise BadInput(f"{self.path} is cut short")

    def _read_header(self) -> Header:
        try:
            header = msgspec.json.decode(next(self._lines(), b""), type=Header)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise BadInput(f"{self.path} is not a fleethealth backup") from None
        if header.version != VERSION:
            raise BadInput(f"{self.path} has format {header.version}, and this release reads format {VERSION}")
        return header

    def _lines(self) -> Iterator[bytes]:
        try:
            self._file.seek(0)
            yield from iter(partial(self._file.readline, _MAX_LINE_BYTES), b"")
        except EOFError:
            raise BadInput(f"{self.path} is cut short") from None
        except (OSError, zlib.error) as error:
            raise BadInput(f"{self.path} is damaged, or is not a fleethealth backup: {error}") from None


def _sync_folder(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
