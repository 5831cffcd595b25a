"""One save: announce it in the head, write the data, then commit it if the fence has not moved."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec.structs import replace

from fleethealth.infra.checkpoint_store.errors import Fenced, StoreFull
from fleethealth.infra.checkpoint_store.job import Job
from fleethealth.infra.checkpoint_store.records import Head, Manifest, Saved, new_save_folder
from fleethealth.schemas.errors import BadInput, Unavailable

MAX_LISTED_CHECKPOINTS = 100
MAX_UNFINISHED_SAVES = 1000


class Save:
    def __init__(self, job: Job, epoch: int, step: int, writer: str) -> None:
        self._job, self._epoch, self._step, self._writer = job, epoch, step, writer
        self.folder = new_save_folder(epoch, step)
        self.key = f"{job.data_key}/{self.folder}"

    def begin(self) -> None:
        self._job.change(self._begun)

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Clears the save away if the block fails."""
        try:
            yield
        except Exception as error:  # an interrupt is treated as a kill, and does not wait for the store
            if isinstance(error, StoreFull):
                self._delete()  # no commit has been tried, and withdrawing needs room
            self._withdraw()
            raise

    def commit(self, manifest: Manifest) -> Saved:
        body = msgspec.json.encode(manifest)
        with self.uploading():
            self._job.backend.write(f"{self.key}/manifest.json", [body], len(body))
        size_bytes = sum(file.size_bytes for file in manifest.files)
        saved = Saved(self.folder, self._epoch, self._step, self._writer, size_bytes, hashlib.sha256(body).hexdigest())
        try:
            self._job.change(lambda head: self._committed(head, saved))
        except (BadInput, Fenced, Unavailable):
            if not self._withdraw():
                raise
        return saved

    def _begun(self, head: Head) -> Head:
        self._check_fence(head)
        if len(head.saving) >= MAX_UNFINISHED_SAVES:
            raise Unavailable(
                f"epoch {self._epoch} of {head.job!r} has {len(head.saving)} unfinished saves; use a new one"
            )
        return replace(head, fence=self._epoch, saving=(*head.saving, self.folder))

    def _committed(self, head: Head, saved: Saved) -> Head:
        self._check_fence(head)
        if self.folder not in head.saving:  # so nothing has kept a prune from its files
            raise Unavailable(f"the head record of {head.job!r} no longer lists the save of step {saved.step}")
        return replace(self._unlisted(head), checkpoints=(saved, *head.checkpoints)[:MAX_LISTED_CHECKPOINTS])

    def _unlisted(self, head: Head) -> Head:
        return replace(head, saving=tuple(other for other in head.saving if other != self.folder))

    def _withdraw(self) -> bool:
        """Clears a failed save away. True if it turns out to have been committed after all."""
        try:
            # Only after this swap is it certain that no commit is still on its way.
            head = self._job.change(self._unlisted)
        except Unavailable:
            return False
        if head.holds(self.folder):
            return True
        self._delete()
        self._check_fence(head)  # the write may have failed because the next epoch pruned its folder
        return False

    def _delete(self) -> None:
        with suppress(Unavailable):
            self._job.backend.delete_folder(self.key)

    def _check_fence(self, head: Head) -> None:
        if head.fence > self._epoch:
            raise Fenced(self._job.name, self._epoch, head.fence) from None
