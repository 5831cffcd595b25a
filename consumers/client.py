"""Giving the controller commands, and reading what it has done."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from confluent_kafka import Message

from fleethealth.infra import kafka
from fleethealth.infra.admin import Admin
from fleethealth.schemas import codec
from fleethealth.schemas.control import Command, Event
from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.topics import Topics
from fleethealth.schemas.wording import duration


def give_commands(settings: Settings, commands: Sequence[Command], wait_seconds: float = 30) -> list[Event]:
    """The controller's answer to each, in the same order."""
    admin = Admin(settings)
    answers: dict[str, Event] = {}
    topics, wanted = admin.topics, {command.id for command in commands}
    with kafka.Reader.of(settings, topics.events, start=admin.end_offsets(topics.events)[0]) as reader:
        sender = kafka.Sender(settings)
        for command in commands:
            sender.send(topics.commands, command.subject or "fleet", command)
        if not sender.flush(seconds=wait_seconds):
            raise kafka.unreachable(settings)
        deadline = time.monotonic() + wait_seconds
        while len(answers) < len(wanted):
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"no controller answered in {duration(wait_seconds)}. The command is recorded, and takes effect "
                    f"if one starts within {duration(settings.repair.stale_seconds)}; "
                    "a cordon, pause or hold, however late"
                )
            for event in _events(reader.poll(0.2)):
                if event.type == "command" and event.ref in wanted:
                    answers[event.ref] = event
    return [answers[command.id] for command in commands]


def read_events(settings: Settings, subject: str | None = None) -> Iterator[Event]:
    with kafka.Reader.of(settings, Topics(settings).events) as reader:
        key = subject and subject.lower().encode()
        yield from _events(m for m in reader.to_end() if key is None or (m.key() or b"").lower() == key)


def _events(messages: Iterator[Message]) -> Iterator[Event]:
    for message in messages:
        with suppress(BadInput):  # not the controller's
            yield codec.decode(message.value(), Event)
