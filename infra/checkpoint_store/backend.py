"""What a checkpoint store needs of the place that holds its bytes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

CHUNK_BYTES = 8 << 20

Append = Callable[[memoryview], None]


class Versioned(NamedTuple):
    body: bytes
    version: str


class Backend(Protocol):
    """Keys are relative, with `/` between plain names. A failure of the storage raises `Unavailable`."""

    def read_head(self, key: str) -> Versioned | None: ...

    def swap_head(self, key: str, body: bytes, version: str | None) -> bool:
        """Replaces the record if it is still at `version` (None: absent).

        Only True is certain. After False or an error the write may have landed, or may yet, so read back.
        """

    def write(self, key: str, chunks: Iterable[bytes], size_bytes: int) -> None:
        """Durable on return."""

    def create(self, key: str) -> AbstractContextManager[Append]:
        """For bytes whose size is not known. Durable once the block has ended without an error."""

    def read_range(self, key: str, start: int, end: int) -> bytes:
        """Raises FileNotFoundError if the key is absent."""

    def read(self, key: str) -> Iterator[bytes]:
        """Raises FileNotFoundError if the key is absent, perhaps part of the way through."""

    def folders(self, key: str) -> set[str]:
        """The names just under `key`, those of files too."""

    def delete_folder(self, key: str) -> None: ...
