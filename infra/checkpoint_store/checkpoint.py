"""A saved checkpoint, checked against its checksums as it is read."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from fleethealth.infra.checkpoint_store.directory import sync_folder, write_durably
from fleethealth.infra.checkpoint_store.errors import CheckpointDamaged, CheckpointPruned
from fleethealth.infra.checkpoint_store.job import Job
from fleethealth.infra.checkpoint_store.records import BLOCK_BYTES, File, Manifest, Saved, decode
from fleethealth.infra.checkpoint_store.streams import CheckedFile, Checksums
from fleethealth.schemas.errors import BadInput, Unavailable, shown


class Checkpoint:
    def __init__(self, job: Job, saved: Saved) -> None:
        self._job, self._saved = job, saved
        self.step, self.epoch, self.writer, self.size_bytes = saved.step, saved.epoch, saved.writer, saved.size_bytes

    def __repr__(self) -> str:
        return f"Checkpoint(job={self._job.name!r}, epoch={self.epoch}, step={self.step}, writer={self.writer!r})"

    def read(self, name: str | None = None) -> bytes:
        """The bytes or the file that was saved. Of a directory, the file at the relative path `name`."""
        number, file = self._find(self._manifest(), name)
        return b"".join(self._verified(str(number), file.sha256, file.path))

    def open(self, name: str | None = None) -> CheckedFile:
        """What `read` gives, as a seekable binary file that holds little of it in memory."""
        return self._open(self._manifest(), name)

    def load_state_dict(self, *, map_location: Any = None, weights_only: bool = True) -> Any:
        """`torch.load` of what `Writer.save_state_dict` saved."""
        import torch

        with self.open() as file:
            return torch.load(file, map_location=map_location, weights_only=weights_only)

    def load_sharded(
        self, state_dict: dict[str, Any], *, process_group: Any = None, planner: Any = None, weights_only: bool = True
    ) -> None:
        """`torch.distributed.checkpoint.load`, into `state_dict`. Every rank calls it, and gets the same error."""
        from fleethealth.infra.checkpoint_store import sharded

        sharded.load(state_dict, self.storage_reader(weights_only=weights_only), process_group, planner)

    def storage_reader(self, *, weights_only: bool = True) -> Any:
        """A `StorageReader`, for code that calls `torch.distributed.checkpoint` itself."""
        from fleethealth.infra.checkpoint_store.sharded_reader import ShardedReader

        manifest = cache(self._manifest)  # read at the first use, from where an error reaches every rank
        return ShardedReader(self._saved.folder, lambda name: self._open(manifest(), name), weights_only)

    def download(self, path: str | os.PathLike[str]) -> Path:
        """Puts the file or the directory at `path`, whole or not at all, and returns where it is."""
        manifest, target = self._manifest(), Path(path)
        try:
            if manifest.kind == "file" and target.is_dir():
                target /= manifest.files[0].path
            real = target.resolve()
            if manifest.kind == "directory" and real.exists() and (not real.is_dir() or any(real.iterdir())):
                raise BadInput(f"cannot download to {target}: it exists, and is not an empty directory")
            if manifest.kind == "file" and real.exists() and not real.is_file():
                raise BadInput(f"cannot download to {target}: it exists, and is not a regular file")
            real.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".fleethealth-download-", dir=real.parent) as scratch:
                staged = Path(scratch, "checkpoint")
                self._fetch(manifest, staged)
                (staged if manifest.kind == "directory" else staged / manifest.files[0].path).replace(real)
            sync_folder(real.parent)
        except OSError as error:
            raise Unavailable(f"cannot download to {target}: {error.strerror}") from None
        return target

    def _fetch(self, manifest: Manifest, root: Path) -> None:
        folders = [root, *(root / name for name in manifest.directories)]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for number, file in enumerate(manifest.files):
            write_durably(root / file.path, self._verified(str(number), file.sha256, file.path))
        for folder in folders:
            sync_folder(folder)

    def _manifest(self) -> Manifest:
        body = b"".join(self._verified("manifest.json", self._saved.manifest_sha256, "manifest.json"))
        return decode(body, Manifest, f"the manifest of {self}")

    def _find(self, manifest: Manifest, name: str | None) -> tuple[int, File]:
        if name is None and manifest.kind == "directory":
            raise BadInput(f"{self} is a directory: use download(path), or read(name) for one of its files")
        for number, file in enumerate(manifest.files):
            if name in (None, file.path):
                return number, file
        raise BadInput(f"{self} has no file {shown(name)}")

    def _open(self, manifest: Manifest, name: str | None) -> CheckedFile:
        number, file = self._find(manifest, name)
        checksums = file.block_sha256 or (file.sha256,)
        if not file.block_sha256 and file.size_bytes > BLOCK_BYTES:  # 0.1.0 saved it, so it is checked whole first
            found = Checksums()
            for chunk in self._verified(str(number), file.sha256, file.path):
                found.add(chunk)
            checksums = found.of(file.path).block_sha256

        def read_block(block: int) -> bytes:
            start, end = block * BLOCK_BYTES, min((block + 1) * BLOCK_BYTES, file.size_bytes)
            with self._explained(file.path):
                body = self._job.backend.read_range(self._key(str(number)), start, end)
                self._check(hashlib.sha256(body).hexdigest(), checksums[block], file.path)
            return body

        return CheckedFile(file.size_bytes, read_block)

    def _verified(self, stored_name: str, sha256: str, name: str) -> Iterator[bytes]:
        """Raises after the last chunk if they were not what was saved."""
        digest = hashlib.sha256()
        with self._explained(name):
            for chunk in self._job.backend.read(self._key(stored_name)):
                digest.update(chunk)
                yield chunk
            self._check(digest.hexdigest(), sha256, name)

    def _key(self, stored_name: str) -> str:
        return f"{self._job.data_key}/{self._saved.folder}/{stored_name}"

    def _check(self, found_sha256: str, saved_sha256: str, name: str) -> None:
        if found_sha256 != saved_sha256:
            raise CheckpointDamaged(f"{self}: {name!r} does not match its checksum")

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
            return
        except FileNotFoundError:
            failure: Unavailable = CheckpointDamaged(f"{self}: {name!r} is missing from the store")
        except Unavailable as error:  # a server may fail in any way on an object that is being deleted
            failure = error
        if not self._job.head().holds(self._saved.folder):
            raise CheckpointPruned(f"{self} was pruned after it was looked up; ask for the latest again")
        raise failure
