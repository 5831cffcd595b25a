"""Checkpoints that a replaced copy of a job cannot overwrite."""

import os
import re
import socket
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from msgspec.structs import replace

from fleethealth.infra.checkpoint_store.backend import Backend
from fleethealth.infra.checkpoint_store.checkpoint import Checkpoint
from fleethealth.infra.checkpoint_store.directory import DirectoryBackend
from fleethealth.infra.checkpoint_store.errors import Fenced, StoreFull
from fleethealth.infra.checkpoint_store.job import Job
from fleethealth.infra.checkpoint_store.records import SAVE_FOLDER, Head, epoch_of, is_unicode, whole_number
from fleethealth.infra.checkpoint_store.saving import MAX_LISTED_CHECKPOINTS
from fleethealth.infra.checkpoint_store.writer import Writer
from fleethealth.schemas.errors import BadInput, shown

MAX_WRITER_CHARACTERS = 200


class CheckpointStore:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @classmethod
    def open(cls, location: str | os.PathLike[str], **s3_options: Any) -> Self:
        """`location` is a directory or `s3://bucket/prefix`. The options are those of obstore's `S3Store`."""
        text = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
        if not text or "\0" in text:
            raise BadInput(f"checkpoint store: expected a directory or s3://bucket/prefix, not {shown(location)}")
        if text.lower().startswith("s3:/"):
            from fleethealth.infra.checkpoint_store.s3 import S3Backend

            return cls(S3Backend(text, s3_options))
        if text.startswith("file:///"):
            text = unquote(text.removeprefix("file://"))
        elif scheme := re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", text):
            raise BadInput(f"checkpoint store: expected a directory or s3://bucket/prefix, not {scheme[0]}/...")
        if s3_options:
            raise BadInput(f"checkpoint store: a directory takes no options, but got {', '.join(s3_options)}")
        root = Path(os.path.expanduser(text)).absolute()
        if os.path.exists(root) and not root.is_dir():
            raise BadInput(f"checkpoint store: {root} is not a directory")
        return cls(DirectoryBackend(root))

    def acquire(self, job: str, epoch: int, *, writer: str | None = None) -> Writer:
        """Raises the job's fence to `epoch`, or raises `Fenced`. `writer` labels the saves; by default host:pid."""
        place, epoch = Job(self._backend, job), whole_number("epoch", epoch)
        name = f"{socket.gethostname()}:{os.getpid()}" if writer is None else writer
        if not isinstance(name, str) or len(name) > MAX_WRITER_CHARACTERS or not is_unicode(name):
            raise BadInput(f"writer: expected a name of up to {MAX_WRITER_CHARACTERS} characters, not {shown(name)}")
        if place.head().fence != epoch:  # otherwise every rank of a large job would queue to write nothing new
            place.change(lambda head: _with_fence(head, epoch))
        return Writer(place, epoch, name)

    def latest(self, job: str) -> Checkpoint | None:
        return next(iter(self.history(job)), None)

    def history(self, job: str) -> list[Checkpoint]:
        """The last checkpoints that have not been pruned, newest first."""
        place = Job(self._backend, job)
        return [Checkpoint(place, saved) for saved in place.head().checkpoints]

    def fence(self, job: str) -> int:
        """The highest epoch that the store has seen for the job, or 0."""
        return Job(self._backend, job).head().fence

    def advance(self, job: str, at_least: int) -> int:
        """Atomically sets the fence to max(fence + 1, at_least) and returns it. No two calls get the same number."""
        place, at_least = Job(self._backend, job), whole_number("at_least", at_least)
        return place.change(lambda head: _with_fence(head, whole_number("epoch", max(head.fence + 1, at_least)))).fence

    def prune(self, job: str, keep: int) -> int:
        """Deletes all but the newest `keep` checkpoints, and what earlier epochs left unfinished. Returns how many."""
        place, keep = Job(self._backend, job), whole_number("keep", keep, 1, MAX_LISTED_CHECKPOINTS)
        # Listed first. A save enters the head before it writes, so a folder that was here and that the head
        # does not name afterwards can never be committed.
        folders = sorted(filter(SAVE_FOLDER.fullmatch, self._backend.folders(place.data_key)))
        if not folders or not place.head().changes:  # with the head lost, the data is all there is
            return 0

        def trimmed(head: Head) -> Head:
            return replace(head, checkpoints=head.checkpoints[:keep])

        try:
            # A swap even if nothing is trimmed: unlike a read, it cannot be answered from a cache.
            head = place.change(trimmed)
        except StoreFull:  # the reserve is gone too, so the data has to go first
            for folder in _surely_unwanted(place.head(), folders, keep):
                self._backend.delete_folder(f"{place.data_key}/{folder}")
            head = place.change(trimmed)
        unwanted = [folder for folder in folders if folder not in head.saving and not head.holds(folder)]
        for folder in unwanted:
            self._backend.delete_folder(f"{place.data_key}/{folder}")
        return len(unwanted)


def _surely_unwanted(head: Head, folders: list[str], keep: int) -> list[str]:
    """What no later head can want, however stale this one is: old checkpoints, and fenced epochs' unfinished saves."""
    fenced = [folder for folder in folders if epoch_of(folder) < head.fence and not head.holds(folder)]
    return [*fenced, *(saved.folder for saved in head.checkpoints[keep:])]


def _with_fence(head: Head, epoch: int) -> Head:
    if head.fence > epoch:
        raise Fenced(head.job, epoch, head.fence)
    return head if head.fence == epoch else replace(head, fence=epoch, saving=())
