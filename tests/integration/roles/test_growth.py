"""What has piled up over a year does not slow a start, and is still there to be read."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
from confluent_kafka import TopicPartition

from benchmarks.startup import released_job_epoch
from fleethealth.consumers.api import archive
from fleethealth.consumers.api.events import Events
from fleethealth.consumers.api.feed import Feed
from fleethealth.consumers.api.model import ReadModel
from fleethealth.consumers.controller.copies import first_needed_offset
from fleethealth.consumers.controller.core.jobs import KEPT_JOBS
from fleethealth.consumers.controller.store import read_committed
from fleethealth.infra.kafka import clients
from fleethealth.infra.vitals import Vitals
from fleethealth.replay.narrowing import Filter
from fleethealth.replay.topics import Recording, Span
from fleethealth.schemas import codec
from fleethealth.schemas.control import Checkpoint, Event, HostState, Incident, JobEpoch
from fleethealth.schemas.event_json import as_json
from fleethealth.schemas.faults import Faults, RuleChange
from fleethealth.schemas.inventory import Inventory
from fleethealth.schemas.reports import Signal
from fleethealth.schemas.verdicts import Blame, Evidence
from fleethealth.streams.scanner.output import fault_from
from fleethealth.streams.triage.engine import Triage
from support import build
from support.live import wait_for

OUTAGE = Incident(Blame("v1", "outage", "group", "rack-0", "default", "outage", group_kind="rack"), 1, 4)


def test_a_released_controllers_jobs_shrink_and_the_next_start_skips_their_tombstones(live):
    live.configure(build.hosts(4))
    topic, total, sender = live.topics.checkpoints, 25_000, clients.Sender(live.settings)
    sender.send(topic, "incident/v1", OUTAGE)
    for n in range(total):
        sender.send(topic, f"job/j{n}", released_job_epoch(f"j{n}", 9 if n == 0 else 1))
    assert sender.flush(seconds=30)
    live.start("controller")
    start = wait_for(lambda: max(first_needed_offset(live.settings), 0), "a copy of the state")
    live.children["controller"].kill()
    assert live.admin.end_offsets(topic)[0] - start < KEPT_JOBS + 1000
    whole = clients.latest_values(live.settings, topic)
    assert {key for key in whole if key.startswith(b"job/")} == {
        b"job/j%d" % n for n in range(total - KEPT_JOBS, total)
    }

    live.start("controller")
    live.start_api()
    wait_for(lambda: live.leader() and live.get("/v1/overview")["led"], "a successor")

    def epoch(job, key):
        return live.call(f"/v1/jobs/{job}/assignments", {"hosts": ["h0"], "idempotency_key": key})[1]["epoch"]

    assert (epoch("j0", "j0-start"), epoch("j24999", "j24999-start")) == (10, 1)
    assert [incident["id"] for incident in live.get("/v1/incidents")["incidents"]] == ["v1"]


def test_an_offset_that_names_no_copy_is_not_believed(live):
    live.configure()
    topic = live.topics.checkpoints
    live.send(topic, OUTAGE, key="incident/v1")
    live.send(topic, *[JobEpoch("j", 1)] * 10_000, key="job/j")
    live.send(topic, Checkpoint(epoch=1, copy_offset=5000), key="epoch/1")
    assert read_committed(live.settings).incidents == [OUTAGE]


def mixed_events(count):
    """h0 has only the first two, and its streak is told of in the middle."""
    blame, evidence = (
        Blame("first", "hardware", "machine", "h0", "default", "repair"),
        Evidence("e", "h0", "disk", 5000),
    )
    events = [Event(0, "verdict", "h0", "why", blame=blame), Event(0, "ticket", "h0", "no rung helped", version=1)]
    for n in range(2, count):
        other = Blame(f"v{n}", "suspect", "machine", f"h{1 + n % 3}", "default", "suspect")
        events.append(Event(n * 1000, "withdrawal" if n % 7 == 0 else "verdict", other.subject, "why", blame=other))
    events[count // 2] = Event(count * 500, "repeats", "h0", "again", blame=blame, evidence=(evidence,), count=9)
    return events


def test_the_api_starts_on_the_newest_events_and_reads_older_ones_when_asked(live):
    live.configure(build.hosts(4))
    events = mixed_events(30_000)
    live.send(live.topics.events, b"junk", *events)
    live.send(live.topics.hosts, HostState("h0", "default", "quarantined"), key="h0")
    live.start_api()
    read = re.search(r'what="records"\} (\d+)', live.get("/metrics"))
    assert int(read[1]) < 3000

    paths = ["/v1/hosts/h0/history", "/v1/tickets", "/v1/rules", "/v1/explain?subject=h0"]
    with ThreadPoolExecutor() as together:
        history, tickets, rules, explained = together.map(live.get, paths)
    first = as_json(events[0]) | {"count": 9, "last_ts": 5}
    assert history == {"events": [first, as_json(events[1]), as_json(events[15_000])], "next": None}
    assert (tickets["tickets"][0]["reason"], explained["verdicts"]) == (
        "no rung helped",
        [first | {"withdrawn": None, "counts": False}],
    )
    fired = {rule["rule"]: rule["fired"] for rule in rules["rules"] if rule["fired"]}
    assert fired == {"hardware": 9, "suspect": sum(event.type == "verdict" for event in events) - 1}


def test_every_page_is_what_a_full_read_gives_whatever_was_asked_before(live, monkeypatch):
    monkeypatch.setattr(archive, "_FETCHED_AT_ONCE", 500)
    live.configure()
    events, whole, lazy = mixed_events(2000), Events(), Events()
    live.send(live.topics.events, *events)
    for offset, event in enumerate(events):
        whole.add(offset, event)
    lazy.first_offset = len(events)
    older = archive.Archive(live.settings, live.admin, lazy)

    async def compare(**query):
        cursor = None
        while True:
            page = await older.answer(lambda: lazy.page(90, cursor, **query))
            assert page == whole.page(90, cursor, **query)
            if (cursor := page[1]) is None:
                return

    async def ask():
        await older.answer(lambda: lazy.page(10))
        assert lazy.first_offset == 1500
        await compare(since_ms=2 * 10**13)
        assert lazy.first_offset == 1500
        await compare(subject="h1", type="withdrawal")
        await compare(since_ms=1_200_000, subject="h2")
        await compare(rule="hardware", type="verdict")
        await compare()

    asyncio.run(ask())


def test_a_running_api_drops_the_events_that_the_topic_has_dropped(live, monkeypatch):
    monkeypatch.setattr("fleethealth.consumers.api.feed._TIDY_SECONDS", 0)
    live.configure()
    live.send(live.topics.events, *mixed_events(100))
    model = ReadModel(live.settings)
    feed = Feed(live.settings, model, Vitals("api", live.settings))
    for done in live.admin.client.delete_records([TopicPartition(live.topics.events, 0, 98)]).values():
        done.result()
    wait_for(lambda: feed.follow() and len(model.events.page(1000)[0]) == 2, "the old events to go")
    assert (model.events.findings()["verdict", "suspect"], model.events.findings()["withdrawal", "suspect"]) == (1, 1)


def test_a_replay_finds_no_difference_in_verdicts_that_were_only_counted(live):
    live.configure(build.hosts(4), mode="observe")
    rules = live.settings.rules

    def fault(n):
        at_ms = round(time.time() * 1000)
        return Faults("default", (fault_from(Signal("h0", "disk", f"s{n}"), at_ms, at_ms, (), Inventory()),))

    live.send(live.topics.faults, RuleChange(msgspec.json.encode(rules).decode()), fault(0), partition=0)
    time.sleep(0.05)
    from_ms = round(time.time() * 1000)
    live.send(live.topics.faults, fault(1), fault(2), partition=0)
    triage = Triage()
    for message in live.messages(live.topics.faults):
        record = codec.decode(message.value(), Faults, RuleChange)
        live.send(live.topics.verdicts, *triage.apply(record, message.offset(), clients.append_ms(message)).findings)

    def replayed(what_if=False):
        span = Span(from_ms, round(time.time() * 1000))
        return Recording(live.settings).replay(span, 0, Filter(), what_if=what_if)

    assert len(replayed().only_replayed) == 1  # no controller has read them yet
    live.start("controller")
    (host,) = wait_for(lambda: read_committed(live.settings).hosts, "the controller")
    assert [streak.count for streak in host.streaks] == [3]
    assert replayed().only_replayed == []
    assert [event for event in replayed(what_if=True).only_replayed if event.type == "verdict"] == []
