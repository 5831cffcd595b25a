"""PyTorch's own FileSystemWriter, over one save of the store.

The coordinator announces the save while it plans, rank N streams file N, and the coordinator commits once every rank
has answered. What is stored is an ordinary directory checkpoint, which `download` turns into PyTorch's usual folder.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from fleethealth.infra.checkpoint_store.backend import Backend
from fleethealth.infra.checkpoint_store.job import Job
from fleethealth.infra.checkpoint_store.records import File, Manifest
from fleethealth.infra.checkpoint_store.saving import Save
from fleethealth.infra.checkpoint_store.streams import Upload, upload_to
from fleethealth.schemas.errors import BadInput


@dataclass(frozen=True)
class _Share:
    """What the coordinator tells a rank."""

    prefix: str  # of the file's name, which PyTorch reads from here
    key: str


class _OneFile(FileSystem):  # type: ignore[misc]
    """The file system as one step of PyTorch's writer sees it: room for one file, whose name is only noted."""

    file: File

    def __init__(self, backend: Backend, key: str) -> None:
        self._backend, self._key = backend, key

    @contextmanager
    def create_stream(self, path: str, mode: str) -> Iterator[Upload]:
        with upload_to(self._backend, self._key) as upload:
            yield upload
        self.file = upload.checksums.of(path)

    def concat_path(self, path: object, suffix: str) -> str:
        return suffix

    def exists(self, path: str) -> bool:
        return False

    def rename(self, path: str, new_path: str) -> None:
        self.file = File(new_path, self.file.size_bytes, self.file.sha256, self.file.block_sha256)


class ShardedWriter(FileSystemWriter):  # type: ignore[misc]
    def __init__(self, job: Job, epoch: int, step: int, name: str) -> None:
        super().__init__(f"epoch-{epoch}-step-{step}", sync_files=False)  # the backend syncs, and PyTorch cannot
        self._job, self._epoch, self._step, self._name = job, epoch, step, name

    def prepare_local_plan(self, plan: Any) -> Any:
        if not self.use_collectives:
            raise BadInput("a fenced checkpoint needs use_collectives=True, so that one rank knows when it is whole")
        return replace(plan, storage_data=self._intent())

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        for rank, plan in enumerate(plans):
            if not plan.usable:  # the rank would take its last plan, which names the last checkpoint's file
                raise BadInput("a fenced checkpoint cannot be saved by a planner with enable_plan_caching")
            if plan.storage_data not in (None, self._intent()):
                raise BadInput(f"rank {rank} saves {plan.storage_data}, but the coordinator saves {self._intent()}")
        self._save = Save(self._job, self._epoch, self._step, self._name)
        self._save.begin()
        return [
            replace(plan, storage_data=_Share(f"__{rank}_", f"{self._save.key}/{rank}"))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Adds a last result, with this rank's file or its error. Raised here, that would skip `finish`."""
        outcome: File | Exception
        try:
            self.fs = _OneFile(self._job.backend, plan.storage_data.key)
            results, outcome = super().write_data(plan, planner).wait(), self.fs.file
        except Exception as error:
            results, outcome = [], error
        done = Future()
        done.set_result([*results, WriteResult(index=None, size_in_bytes=0, storage_data=outcome)])
        return done

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        outcomes = [of_rank[-1].storage_data for of_rank in results]
        with self._save.uploading():
            for rank, outcome in enumerate(outcomes):
                if isinstance(outcome, Exception):
                    outcome.add_note(f"This happened on rank {rank}.")
                    raise outcome
            self.fs = _OneFile(self._job.backend, f"{self._save.key}/{len(results)}")
            super().finish(metadata, [of_rank[:-1] for of_rank in results])
            stored = self._job.backend.folders(self._save.key)
            for rank in range(len(results)):
                if str(rank) not in stored:
                    raise BadInput(f"the file of rank {rank} is not in the coordinator's store; all must share one")
        self._save.commit(Manifest("directory", (*outcomes, self.fs.file)))

    def _intent(self) -> str:
        return f"step {self._step} of {self._job.name!r} in epoch {self._epoch}"
