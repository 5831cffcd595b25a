"""Each heartbeat is scanned at its own append time, though most are not asked for it."""

import random
from itertools import groupby

import pytest

from fleethealth.streams.scanner.records import HeldMessage, by_append_time


def held(times_ms):
    return [HeldMessage(index, b"h0", b"", at_ms) for index, at_ms in enumerate(times_ms)]


@pytest.mark.parametrize("seed", range(20))
def test_batches_of_any_size_keep_their_times_also_when_the_clock_steps_back(seed):
    chance = random.Random(seed)
    sizes = [chance.choice((1, 2, chance.randint(1, 40), 100)) for _ in range(60)]
    times_ms = chance.sample(range(1000), len(sizes))
    messages = held(at_ms for at_ms, size in zip(times_ms, sizes, strict=True) for _ in range(size))
    expected = [(at_ms, list(run)) for at_ms, run in groupby(messages, lambda each: each.append_ms)]
    assert list(by_append_time(messages)) == expected


def test_no_record_is_lost_when_the_clock_comes_back_to_the_same_millisecond():
    messages = held([5, 5, 9000, 5, 5, 6])
    assert [each for _, together in by_append_time(messages) for each in together] == messages
    assert list(by_append_time([])) == []
