"""Batches to the database, a few requests at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

from fleethealth.consumers.metrics.batches import Batch, joined
from fleethealth.consumers.metrics.database import Database, Outcome
from fleethealth.consumers.metrics.points import Points, Run
from fleethealth.consumers.metrics.unchanged import Unchanged

REQUEST_HEARTBEATS = 200
REQUESTS_AT_ONCE = 4


def write_batches(
    batches: Sequence[Batch], unchanged: Unchanged, database: Database, most: int = REQUEST_HEARTBEATS
) -> bool:
    """Takes at most one batch of each partition. False if the role was stopped first."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        requests = _Requests(threads, database, unchanged)
        for batch in batches:
            silent = unchanged.silent(batch.partition, batch.first_ms)
            for at in range(0, len(silent), most):
                if not requests.start(silent[at : at + most], unchanged.ends):
                    return False
        parts = chain.from_iterable(batch.parts(most) for batch in batches)
        # Prometheus refuses a whole request for one point that it is past, so a part that it may have goes by itself.
        for runs in parts if any(batch.is_closed for batch in batches) else joined(parts, most):
            if not requests.start(runs, unchanged.thinned):
                return False
        return requests.finish()


class _Requests:
    """Those that await an answer. No two of them have the same host, so each series arrives in order."""

    def __init__(self, threads: ThreadPoolExecutor, database: Database, unchanged: Unchanged) -> None:
        self._threads, self._database, self._unchanged = threads, database, unchanged
        self._open: deque[tuple[set[bytes], Sequence[Run], Future[Outcome]]] = deque()

    def start(self, runs: Sequence[Run], points_of: Callable[[Sequence[Run]], Points]) -> bool:
        hosts = {run.host for run in runs}
        while len(self._open) >= REQUESTS_AT_ONCE or any(hosts & others for others, _, _ in self._open):
            if not self._finish_oldest():
                return False
        self._open.append((hosts, runs, self._threads.submit(self._database.write, points_of(runs))))
        return True

    def finish(self) -> bool:
        return all(self._finish_oldest() for _ in range(len(self._open)))

    def _finish_oldest(self) -> bool:
        _, runs, answer = self._open.popleft()
        if answer.result() == "refused":
            self._unchanged.forget(runs)
        return answer.result() != "stopped"
