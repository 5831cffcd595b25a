"""The stored format: where things lie, the head record and the manifest."""

import hashlib
import re
import uuid
from contextlib import suppress
from operator import index
from typing import Literal, SupportsIndex, TypeVar

import msgspec
from msgspec import Struct

from fleethealth.infra.checkpoint_store.errors import CheckpointDamaged
from fleethealth.schemas.errors import BadInput, shown

FORMAT = 1
BLOCK_BYTES = 8 << 20
MAX_JOB_CHARACTERS = 1000
MAX_NUMBER = 2**63 - 1
SAVE_FOLDER = re.compile(r"epoch-\d{1,19}-step-\d{1,19}-[0-9a-f]{32}")

_PLAIN_JOB = re.compile(r"[a-z0-9]([a-z0-9._-]{0,98}[a-z0-9])?")


def _check_folder(folder: str) -> None:
    if not SAVE_FOLDER.fullmatch(folder):
        raise ValueError(f"{shown(folder)} is not a checkpoint's folder")


class Stored(Struct, frozen=True, kw_only=True):
    format: int = FORMAT


class Saved(Struct, frozen=True):
    folder: str
    epoch: int
    step: int
    writer: str
    size_bytes: int
    manifest_sha256: str

    def __post_init__(self) -> None:
        _check_folder(self.folder)


class Head(Stored, frozen=True):
    job: str
    fence: int = 0
    checkpoints: tuple[Saved, ...] = ()  # newest first
    saving: tuple[str, ...] = ()  # folders of the current epoch's unfinished saves
    # Ids of the last swaps. A writer that got no answer looks for its own here. They also keep any two bodies
    # different, which matters where the ETag follows the content.
    changes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for folder in self.saving:
            _check_folder(folder)

    def holds(self, folder: str) -> bool:
        return any(saved.folder == folder for saved in self.checkpoints)


class File(Struct, frozen=True, omit_defaults=True):
    path: str
    size_bytes: int
    sha256: str
    # Of each BLOCK_BYTES of a longer file, so that a part can be checked alone. 0.1.0 neither writes nor reads them.
    block_sha256: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.block_sha256 and len(self.block_sha256) != -(-self.size_bytes // BLOCK_BYTES):
            raise ValueError(f"the checksums of {shown(self.path)} do not cover its size")


class Manifest(Stored, frozen=True):
    kind: Literal["file", "directory"]
    files: tuple[File, ...]  # each is stored under its place in this list, so its name never enters a key
    directories: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.kind == "file" and len(self.files) != 1:
            raise ValueError("a single file is expected")
        for path in (*self.directories, *(file.path for file in self.files)):
            if "\0" in path or {"", ".", ".."} & set(path.split("/")):
                raise ValueError(f"the path {shown(path)} does not stay inside the checkpoint")


Record = TypeVar("Record", bound=Stored)


def decode(body: bytes, kind: type[Record], what: str) -> Record:
    try:
        found = msgspec.json.decode(body, type=Stored).format
        if found <= FORMAT:
            return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CheckpointDamaged(f"{what} cannot be read: {error}") from None
    raise BadInput(f"{what} has format {found}, and this fleethealth reads up to {FORMAT}; upgrade fleethealth")


def job_key(job: str) -> str:
    """One folder name for each job, even where the file system ignores case."""
    if not isinstance(job, str) or not 0 < len(job) <= MAX_JOB_CHARACTERS or not is_unicode(job):
        raise BadInput(f"job: expected a name of 1 to {MAX_JOB_CHARACTERS} characters, not {shown(job)}")
    if _PLAIN_JOB.fullmatch(job):
        return job
    hint = re.sub(r"[^a-z0-9]+", "-", job.lower())[:60]
    return f"_{hint}-{hashlib.sha256(job.encode()).hexdigest()[:32]}"


def is_unicode(text: str) -> bool:
    """False for a name that came from bytes which are not UTF-8."""
    return not re.search("[\ud800-\udfff]", text)


def new_save_folder(epoch: int, step: int) -> str:
    return f"epoch-{epoch}-step-{step}-{uuid.uuid4().hex}"


def epoch_of(save_folder: str) -> int:
    return int(save_folder.split("-")[1])


def whole_number(name: str, value: object, least: int = 0, most: int = MAX_NUMBER) -> int:
    """Also takes NumPy's and PyTorch's integers."""
    with suppress(TypeError):
        if isinstance(value, SupportsIndex) and not isinstance(value, bool) and least <= index(value) <= most:
            return index(value)
    raise BadInput(f"{name}: expected a whole number from {least} to {most}, not {shown(value)}")
