"""PyTorch's own FileSystemReader, over a checkpoint's checked files."""

import io
import pickle
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException, FileSystemReader
from torch.distributed.checkpoint.filesystem import FileSystem

from fleethealth.infra.checkpoint_store.streams import CheckedFile
from fleethealth.schemas.errors import BadInput, Unavailable

_METADATA_CLASSES = {
    "collections": {"OrderedDict"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},  # Python 3.13's name for it
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta",
        "TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING",
    },
}  # fmt: skip
_IF_TRUSTED = "if you trust the checkpoint, pass weights_only=False"


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise BadInput(f"the checkpoint's metadata holds a {module}.{name}; {_IF_TRUSTED}")
        return super().find_class(module, name)


class _WeightsOnly:
    """Stands before any planner, because PyTorch's own unpickles whatever is not a tensor without restriction."""

    def __init__(self, planner: Any) -> None:
        self._planner = planner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)

    def load_bytes(self, item: Any, value: io.BytesIO) -> None:
        try:
            torch.save(torch.load(value, weights_only=True), plain := io.BytesIO())
        except pickle.UnpicklingError:
            raise BadInput(f"the checkpoint's {item.dest_index.fqn!r} is not plain data; {_IF_TRUSTED}") from None
        plain.seek(0)
        self._planner.load_bytes(item, plain)


class _CheckedFiles(FileSystem):  # type: ignore[misc]
    def __init__(self, open_file: Callable[[str], CheckedFile]) -> None:
        self._open_file = open_file

    def create_stream(self, path: str, mode: str) -> CheckedFile:
        return self._open_file(path)

    def concat_path(self, path: object, suffix: str) -> str:
        return suffix


class ShardedReader(FileSystemReader):  # type: ignore[misc]
    def __init__(self, folder: str, open_file: Callable[[str], CheckedFile], weights_only: bool) -> None:
        super().__init__(folder)
        self.fs = _CheckedFiles(open_file)
        self._folder, self._weights_only = folder, weights_only

    def read_metadata(self) -> Any:
        try:
            with self.fs.create_stream(".metadata", "rb") as file:
                return (_MetadataUnpickler if self._weights_only else pickle.Unpickler)(file).load()
        except (BadInput, Unavailable) as error:
            # PyTorch turns any Exception from here into an AssertionError. This is not an Exception.
            raise CheckpointException("metadata", {0: (error, traceback.StackSummary())}) from None

    def prepare_local_plan(self, plan: Any) -> Any:
        return replace(plan, storage_data=self._folder)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        for rank, plan in enumerate(plans):
            if plan.storage_data not in (None, self._folder):
                raise Unavailable(f"rank {rank} loads {plan.storage_data}, but the coordinator loads {self._folder}")
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        # In the order of the file, so that a block is fetched once.
        items = sorted(plan.items, key=lambda item: self.storage_data[item.storage_index].offset)
        return super().read_data(replace(plan, items=items), _WeightsOnly(planner) if self._weights_only else planner)
