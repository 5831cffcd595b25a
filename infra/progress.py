"""Progress bars on standard error. They appear only on a terminal, and only within `showing()`.

So the code that roles share with commands may ask for a bar freely, and a role or an agent never loads the library.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")

DELAY_SECONDS = 0.5  # work that ends sooner shows nothing
REDRAW_SECONDS = 0.1

_is_showing = False
_bars: "dict[tqdm[Any], float]" = {}  # each open bar, with the time of its last drawing that is off the screen


@contextmanager
def showing() -> Iterator[None]:
    """Also a decorator. A bar that an error leaves open is taken away before the error is printed."""
    global _is_showing
    _is_showing = sys.stderr.isatty()
    try:
        yield
    finally:
        _is_showing = False
        while _bars:
            _bars.popitem()[0].close()


@contextmanager
def _bar(doing: str, **options: Any) -> "Iterator[tqdm[Any]]":
    from tqdm import tqdm

    # By default it starts a thread and makes a semaphore, and some commands go on to fork.
    tqdm.monitor_interval = 0
    if not _bars:
        tqdm.set_lock(threading.RLock())
    columns, lines = os.get_terminal_size(sys.stderr.fileno())  # zero in some containers, where nothing would show
    size: dict[str, Any] = {"dynamic_ncols": True} if columns and lines else {"ncols": 79, "nrows": 24}
    with tqdm(desc=doing, leave=False, delay=DELAY_SECONDS, mininterval=REDRAW_SECONDS, **size, **options) as bar:
        _bars[bar] = bar.start_t if DELAY_SECONDS else 0
        try:
            yield bar
        finally:
            _bars.pop(bar, None)


def counted(items: Iterable[T], doing: str, unit: str, total: int | None = None) -> Iterable[T]:
    """With no bar to show, it gives back `items` itself, so that a loop over them costs no more."""

    def with_bar() -> Iterator[T]:
        with _bar(doing, iterable=items, total=total, unit=f" {unit}", unit_scale=True) as bar:
            yield from bar

    return with_bar() if _is_showing else items


@contextmanager
def reading(paths: Iterable[Path], doing: str) -> Iterator[Callable[[int], object] | None]:
    """Gives a function to call with each further number of bytes that has been read from these files."""
    if not _is_showing:
        yield None
        return
    total = None
    with suppress(OSError):
        files = list(paths)
        total = sum(path.stat().st_size for path in files) if all(path.is_file() for path in files) else None
    with _bar(doing, total=total, unit="B", unit_scale=True, miniters=1) as bar:
        yield bar.update


@contextmanager
def waiting(doing: str) -> Iterator[None]:
    """Shows the time that has passed, for work that cannot tell how far it has come."""
    if not _is_showing:
        yield
        return
    done = threading.Event()
    with _bar(doing, bar_format="{desc}: {elapsed}", miniters=0) as bar:

        def tick() -> None:
            while not done.wait(0.25):
                bar.update(0)

        (ticker := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            ticker.join()


def make_room() -> None:
    """Call it before printing a line. The bar comes back under that line."""
    for bar, cleared in _bars.items():
        if bar.last_print_t > cleared:
            bar.clear()
            _bars[bar] = bar.last_print_t
