"""Reading and updating the `inventory` topic."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

from confluent_kafka import Message

from fleethealth.infra import progress
from fleethealth.infra.kafka.admin import Admin
from fleethealth.infra.kafka.clients import Reader, Sender, latest_values, unreachable
from fleethealth.infra.kafka.state_topics import REPAIR_COMMAND, StateTopic
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.inventory import Inventory, InventoryRecord, ListedHost, ReportedHost, key_of
from fleethealth.schemas.inventory_plan import FileRow, InventoryUpdate, Sources, plan
from fleethealth.schemas.inventory_records import REPORTED_SUFFIX
from fleethealth.schemas.renaming import Rename, refuse_unsafe
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.state_records import decode_host, decode_inventory, decode_liveness
from fleethealth.schemas.topics import Topics

log = logging.getLogger(__name__)

_REPORTED = REPORTED_SUFFIX.encode()


def _records(messages: Iterable[Message], on_damage: Callable[[Message, BadInput], None]) -> Iterator[InventoryRecord]:
    for message in messages:
        try:
            if (value := message.value()) is not None:
                yield decode_inventory(message.key() or b"", value)
        except BadInput as error:  # no dead letter: every role reads this topic again at every start
            on_damage(message, error)


def _pass_over(message: Message, error: BadInput) -> None:
    """A role that is running still has the key's last good value."""
    log.warning("%s offset %s is passed over: %s. Run `%s`", message.topic(), message.offset(), error, REPAIR_COMMAND)


def _load(settings: Settings, messages: Iterable[Message], inventory: Inventory) -> Inventory:
    """Raises Unavailable if damage may hide a host's listing, and with it the host's mode and budget."""
    errors: list[BadInput] = []
    inventory.load(_records(messages, lambda _, error: errors.append(error)))
    if errors:
        StateTopic(settings, Topics(settings).inventory, decode_inventory).read().refuse_losses()
    return inventory


class InventoryFeed:
    """The one way in which a role follows the topic. Making it reads all that is there now, into `empty` if given."""

    def __init__(self, settings: Settings, empty: Inventory | None = None) -> None:
        self._settings, self._topic = settings, Topics(settings).inventory
        self._reader = Reader.of(settings, self._topic)
        self._first_report_offset: int | None = None
        self.inventory = _load(settings, self._noting_reports(self._reader.to_end()), empty or Inventory())

    def poll(self, most: int = 20_000) -> Iterator[InventoryRecord]:
        """New records, for a caller that applies them itself."""
        return _records(self._noting_reports(self._reader.poll(most=most)), _pass_over)

    def follow(self, most: int = 20_000) -> None:
        for record in self.poll(most):
            self.inventory.apply(record)

    def reports_again(self, is_wanted: Callable[[bytes], bool]) -> Iterator[ReportedHost]:
        """Reads once more, oldest first, what the hosts with the wanted names have said of themselves."""
        if self._first_report_offset is None:
            return
        with Reader.of(self._settings, self._topic, start=self._first_report_offset) as reader:
            wanted = (
                message
                for message in reader.to_end()
                if (key := message.key()) and key.endswith(_REPORTED) and is_wanted(key[: -len(_REPORTED)])
            )
            yield from (record for record in _records(wanted, _pass_over) if isinstance(record, ReportedHost))

    def _noting_reports(self, messages: Iterable[Message]) -> Iterator[Message]:
        for message in messages:
            if self._first_report_offset is None and (message.key() or b"").endswith(_REPORTED):
                self._first_report_offset = message.offset()
            yield message


def read_inventory_topic(settings: Settings) -> Inventory:
    with Reader.of(settings, Topics(settings).inventory) as reader:
        return _load(settings, reader.to_end(), Inventory())


def update_inventory(settings: Settings, hosts: list[ListedHost] | Sources) -> InventoryUpdate:
    """Adds and changes hosts. None is removed, so a partial file is harmless. A listing speaks of every field."""
    update = plan_update(settings, hosts if isinstance(hosts, Sources) else Sources(list(map(FileRow, hosts))))
    write_update(settings, update)
    return update


def plan_update(settings: Settings, sources: Sources, *, has_topic: bool = True) -> InventoryUpdate:
    """Writes nothing. Raises BadInput for a change that is not safe."""
    update = plan(settings, read_inventory_topic(settings) if has_topic else Inventory(), sources)
    if update.renames:
        _check_renames(settings, update.renames)
    return update


def write_update(settings: Settings, update: InventoryUpdate) -> None:
    sender, topic = Sender(settings), Topics(settings).inventory
    for record in progress.counted(update.records, "Writing the inventory", "records"):
        sender.send(topic, key_of(record), record)
    if not sender.flush(seconds=60):
        raise unreachable(settings)


def _check_renames(settings: Settings, renames: Sequence[Rename]) -> None:
    topics, keys = Topics(settings), {name.encode() for rename in renames for name in (rename.old, rename.new)}
    partitions = range(Admin(settings).partition_count(topics.liveness))
    hosts, liveness = latest_values(settings, topics.hosts), latest_values(settings, topics.liveness, partitions)
    states = {key.decode(): decode_host(key, hosts[key]) for key in keys & hosts.keys()}
    heard = (decode_liveness(key, liveness[key]) for key in keys & liveness.keys())
    refuse_unsafe(renames, states, {each.host for each in heard if each.presence == "alive"})
