"""The ways in which one epoch of a job can save."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from fleethealth.infra.checkpoint_store.checkpoint import Checkpoint
from fleethealth.infra.checkpoint_store.job import Job
from fleethealth.infra.checkpoint_store.records import File, Manifest, whole_number
from fleethealth.infra.checkpoint_store.saving import Save
from fleethealth.infra.checkpoint_store.sources import Data, SourceFile, source_of
from fleethealth.infra.checkpoint_store.streams import Checksums, Upload, upload_to


class Writer:
    def __init__(self, job: Job, epoch: int, name: str) -> None:
        self._job = job
        self.epoch, self.name = epoch, name

    def save(self, step: int, data: Data) -> Checkpoint:
        """Makes `data` (bytes, a file object, or the path of a file or a directory) the latest, or raises `Fenced`."""
        save, source = self._new_save(step), source_of(data)
        save.begin()
        with save.uploading():
            files = tuple(self._upload_file(f"{save.key}/{number}", file) for number, file in enumerate(source.files))
        return Checkpoint(self._job, save.commit(Manifest(source.kind, files, tuple(source.directories))))

    @contextmanager
    def open(self, step: int) -> Iterator[Upload]:
        """A binary file to write to. It becomes the latest checkpoint when the block ends without an error."""
        save = self._new_save(step)
        save.begin()
        with save.uploading(), upload_to(self._job.backend, f"{save.key}/0") as file:
            yield file
        save.commit(Manifest("file", (file.checksums.of("data"),)))

    def save_state_dict(self, step: int, state_dict: object) -> None:
        """`torch.save`, straight to the store."""
        import torch

        with self.open(step) as file:
            torch.save(state_dict, file)

    def save_sharded(
        self, step: int, state_dict: dict[str, Any], *, process_group: Any = None, planner: Any = None
    ) -> None:
        """`torch.distributed.checkpoint.save`. Every rank calls it, writes its own shards, and gets the same error."""
        from fleethealth.infra.checkpoint_store import sharded

        sharded.save(state_dict, self.storage_writer(step), process_group, planner)

    def async_save_sharded(
        self, step: int, state_dict: dict[str, Any], *, process_group: Any = None, planner: Any = None
    ) -> Future[None]:
        """Copies the state to memory, and saves it from a thread. The future raises what `save_sharded` would."""
        from fleethealth.infra.checkpoint_store import sharded

        return sharded.async_save(state_dict, self.storage_writer(step), process_group, planner)

    def storage_writer(self, step: int) -> Any:
        """A `StorageWriter`, for code that calls `torch.distributed.checkpoint` itself."""
        from fleethealth.infra.checkpoint_store.sharded_writer import ShardedWriter

        return ShardedWriter(self._job, self.epoch, whole_number("step", step), self.name)

    def _new_save(self, step: int) -> Save:
        return Save(self._job, self.epoch, whole_number("step", step), self.name)

    def _upload_file(self, key: str, file: SourceFile) -> File:
        if file.size_bytes is None:
            with upload_to(self._job.backend, key) as upload:
                upload.writelines(file.chunks)
            return upload.checksums.of(file.name)
        checksums = Checksums()

        def counted() -> Iterator[bytes]:
            for chunk in file.chunks:
                checksums.add(chunk)
                yield chunk

        self._job.backend.write(key, counted(), file.size_bytes)
        return checksums.of(file.name)
