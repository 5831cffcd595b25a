"""Which hosts run a job, for the repairs that wait until a host is idle."""

from collections.abc import Iterator

from fleethealth.consumers.lifecycle.lifecycle import Activity
from fleethealth.infra import kafka
from fleethealth.infra.admin import Admin
from fleethealth.schemas import codec
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.reports import Liveness
from fleethealth.schemas.rule_settings import WarningRule
from fleethealth.schemas.settings import Settings


class ActivityFeed:
    """Follows `liveness`, which is as large as the fleet, only if a warning is on or `is_needed`."""

    def __init__(self, settings: Settings, *, is_needed: bool) -> None:
        self._reader: kafka.Reader | None = None
        self._unread: list[Activity] = []
        if is_needed or any(isinstance(r, WarningRule) and r.mode == "on" for r in settings.rules.by_name().values()):
            admin = Admin(settings)
            topic = admin.topics.liveness
            self._reader = kafka.Reader.of(settings, topic, range(admin.partition_count(topic)))
            self._unread = [_activity(message.key(), message.value()) for message in self._reader.to_end()]

    def poll(self) -> Iterator[Activity]:
        unread, self._unread = self._unread, []
        yield from unread
        for message in self._reader.poll(most=2000) if self._reader else ():
            yield _activity(message.key(), message.value())


def _activity(key: bytes | None, value: bytes | None) -> Activity:
    try:
        record = codec.decode(value, Liveness)
    except BadInput:  # a host whose jobs are unknown is not taken for idle
        return Activity((key or b"").decode(errors="replace"), is_busy=True)
    return Activity(record.host, bool(record.running_jobs))
