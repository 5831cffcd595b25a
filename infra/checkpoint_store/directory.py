"""A store in a directory.

The swap takes no lock, so a stopped process or a dead host blocks no one. A head record is written under a name that
is never used again, and an empty pointer file in `current/` is renamed from the old record's name to the new one's.
Of all who saw one pointer, only one can rename it, however late the others wake.
"""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tenacity import RetryError, TryAgain, retry, retry_never, stop_after_attempt, wait_incrementing

from fleethealth.infra.checkpoint_store.backend import CHUNK_BYTES, Append, Versioned
from fleethealth.infra.checkpoint_store.errors import CheckpointDamaged, StoreFull
from fleethealth.infra.checkpoint_store.reserve import fill_reserve, release_reserve
from fleethealth.schemas.errors import Unavailable

_VERSION = re.compile(r"(\d+)-[0-9a-f]{32}")
_READ_ATTEMPTS = 50


@retry(retry=retry_never, stop=stop_after_attempt(_READ_ATTEMPTS), wait=wait_incrementing(0, 0.001))
def _read_head(folder: Path) -> Versioned | None:
    try:
        pointers = [name for name in os.listdir(folder / "current") if _VERSION.fullmatch(name)]
    except FileNotFoundError:
        return None
    # A swap meanwhile can make the listing show both names or neither, or remove the record.
    if len(pointers) == 1:
        with _unless_gone():
            return Versioned((folder / f"{pointers[0]}.json").read_bytes(), pointers[0])
    raise TryAgain


class DirectoryBackend:
    def __init__(self, root: Path) -> None:
        self._root = root

    def read_head(self, key: str) -> Versioned | None:
        folder = self._root / key
        with self._reported():
            try:
                return _read_head(folder)
            except RetryError:
                raise CheckpointDamaged(
                    f"{folder / 'current'} must hold one file, named after a record in {folder}"
                ) from None

    def swap_head(self, key: str, body: bytes, version: str | None) -> bool:
        try:
            swapped = self._swap_head(key, body, version)
        except StoreFull:
            release_reserve(self._root)  # for the caller's next try
            raise
        if swapped:
            fill_reserve(self._root)  # a save begins with a swap, so its data cannot take this room
        return swapped

    def _swap_head(self, key: str, body: bytes, version: str | None) -> bool:
        folder = self._root / key
        generation = int(version.partition("-")[0]) + 1 if version else 1
        new = f"{generation}-{uuid.uuid4().hex}"
        try:
            self.write(f"{key}/{new}.json", [body], len(body))
        except StoreFull:
            with suppress(OSError):
                (folder / f"{new}.json").unlink()
            raise
        with self._reported():
            try:
                if version:
                    os.rename(folder / "current" / version, folder / "current" / new)
                else:
                    (folder / new).mkdir()
                    (folder / new / new).touch()
                    sync_folder(folder / new)
                    os.rename(folder / new, folder / "current")  # refused once `current` holds a pointer
                    sync_folder(folder)
            except OSError as error:
                # The record stays: NFS can report a rename that worked as failed. The next winner clears it.
                if error.errno in (errno.ENOENT, errno.ESTALE, errno.ENOTEMPTY, errno.EEXIST):
                    return False
                raise
            sync_folder(folder / "current")
        with suppress(OSError):
            _clear_past_records(folder, generation, new)
        return True

    def write(self, key: str, chunks: Iterable[bytes], size_bytes: int) -> None:
        path = self._root / key
        with self._reported():
            _make_folder(path.parent)
            write_durably(path, chunks)
            sync_folder(path.parent)

    @contextmanager
    def create(self, key: str) -> Iterator[Append]:
        path = self._root / key
        with self._reported():
            _make_folder(path.parent)
            file = path.open("xb")

        def append(chunk: memoryview) -> None:
            with self._reported():
                file.write(chunk)

        try:
            yield append
            with self._reported():
                file.flush()
                os.fsync(file.fileno())
                file.close()
                sync_folder(path.parent)
        finally:
            with suppress(OSError):  # after a failure, whose error says more
                file.close()

    def read_range(self, key: str, start: int, end: int) -> bytes:
        with self._reported(), _unless_gone(), (self._root / key).open("rb") as file:
            file.seek(start)
            return file.read(end - start)
        raise FileNotFoundError(key)

    def read(self, key: str) -> Iterator[bytes]:
        with self._reported(), _unless_gone(), (self._root / key).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
            return
        raise FileNotFoundError(key)

    def folders(self, key: str) -> set[str]:
        with self._reported(), _unless_gone():
            return set(os.listdir(self._root / key))
        return set()

    def delete_folder(self, key: str) -> None:
        folder = self._root / key
        with self._reported(), _unless_gone():
            for name in os.listdir(folder):
                if not name.startswith(".nfs"):  # NFS keeps a deleted file under such a name while it is open
                    (folder / name).unlink(missing_ok=True)
            try:
                folder.rmdir()
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:  # still in use; the next prune takes the rest
                    raise

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failure = StoreFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else Unavailable
            raise failure(f"the checkpoint store {self._root} cannot be used: {error}") from None


def write_durably(path: Path, chunks: Iterable[bytes]) -> None:
    with path.open("xb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have no fsync for a folder
            raise
    finally:
        os.close(descriptor)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def _clear_past_records(folder: Path, generation: int, winner: str) -> None:
    """Nothing else of this generation or an earlier one can become current any more."""
    for path in folder.iterdir():
        found = _VERSION.fullmatch(path.stem)
        if found and int(found[1]) <= generation and path.stem != winner:
            if path.suffix:
                path.unlink(missing_ok=True)
            else:
                shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
