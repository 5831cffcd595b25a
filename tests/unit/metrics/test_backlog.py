"""The order in which the metrics role writes its partitions."""

import random

import pytest

from fleethealth.consumers.metrics.backlog import Backlog

START_MS, MINUTE_MS = 1_800_000_000_000, 60_000


def backlog_of(partitions):
    backlog = Backlog()
    for partition in range(partitions):
        backlog.assign(partition)
    return backlog


def write(backlog):
    written = []
    while ready := backlog.ready():
        written += ready
        backlog.on_written(ready)
    return written


@pytest.mark.parametrize("seed", range(10))
def test_no_partition_is_written_an_hour_behind_another_however_they_are_fetched(seed):
    chance, backlog, written = random.Random(seed), backlog_of(4), []
    unread = {n: sorted(chance.sample(range(600), chance.choice([0, 5, 300]))) for n in range(4)}
    expected = sum(map(len, unread.values()))
    while unread:
        minutes = unread[partition := chance.choice(list(unread))]
        for _ in range(min(chance.choice([1, 200]), len(minutes))):
            minute = minutes.pop(0)
            backlog.on_record(partition, minute, START_MS + minute * MINUTE_MS, (b"%d" % partition, b"values"))
        if not minutes:
            del unread[partition]
            backlog.on_end(partition)
        written += write(backlog)

    newest = 0
    for batch in written:
        assert batch.first_offset > (newest := max(newest, batch.last_offset)) - 60
    assert sum(len(run.rows) for batch in written for part in batch.parts(200) for run in part) == expected


def test_a_partition_waits_for_one_that_has_not_been_fetched_but_not_for_an_empty_one():
    backlog = backlog_of(2)
    backlog.on_record(0, 0, START_MS, (b"a", b"values"))
    assert (write(backlog), backlog.ahead()) == ([], {0})
    backlog.on_end(1)
    assert len(write(backlog)) == 1


def test_a_host_gets_no_second_value_for_a_millisecond_that_has_been_written():
    backlog = backlog_of(1)
    backlog.on_record(0, 0, START_MS, (b"a", b"first"))
    write(backlog)
    for offset, (host, at_ms) in enumerate([(b"a", START_MS), (b"b", START_MS), (b"a", START_MS + 1)], 1):
        backlog.on_record(0, offset, at_ms, (host, b"later"))
    ((runs,),) = (batch.parts(200) for batch in write(backlog))
    assert [(run.host, len(run.rows)) for run in runs] == [(b"b", 1), (b"a", 1)]
