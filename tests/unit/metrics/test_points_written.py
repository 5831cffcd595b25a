"""Which points the metrics role writes, however heartbeats fall into batches and requests."""

import random
import threading
from collections import defaultdict
from itertools import pairwise

import msgspec
import pytest

from fleethealth.consumers.metrics import records
from fleethealth.consumers.metrics.batches import Batch
from fleethealth.consumers.metrics.remote_write import encode_request
from fleethealth.consumers.metrics.unchanged import Unchanged
from fleethealth.consumers.metrics.writer import REQUESTS_AT_ONCE, write_batches
from fleethealth.schemas import codec
from fleethealth.schemas.reports import Heartbeat
from fleethealth.schemas.settings import Monitoring
from support.remote_write import packed_gpus, series_in

START_MS, STEP_MS, EVERY_MS = 1_800_000_000_000, 10_000, 60_000


class Stored:
    def __init__(self):
        self.series, self.outcome, self.heartbeats_a_request = defaultdict(list), "written", []

    def write(self, points):
        self.heartbeats_a_request.append(len(points.times_ms))
        for key, samples in series_in(encode_request(points).body).items() if self.outcome == "written" else ():
            self.series[key] += samples
        return self.outcome


def batch_of(heartbeats, partition=0, first_ms=None, **options):
    batch = Batch(partition, 0, first_ms or heartbeats[0][1], **options)
    for host, at_ms, gpus in heartbeats:
        batch.add(host.encode(), at_ms, b"".join(packed_gpus(gpus)))
    batch.last_offset = len(heartbeats) - 1
    return batch


def history(chance):
    """Hosts whose values move, become unobserved and come back, and that lose GPUs and fall silent."""
    hosts, heartbeats = {name: [{} for _ in range(12)] for name in ("a", "bb", "süd" * 60)}, []
    counts, away = dict.fromkeys(hosts, 2), dict.fromkeys(hosts, 0)
    for step in range(50):
        for host, gpus in hosts.items():
            for gpu in gpus:
                for name, often in (("power_w", 0.8), ("pcie_width", 0.1), ("pcie_replays", 0.05)):
                    if not step or chance.random() < often:
                        gpu[name] = chance.randrange(4)
                    if chance.random() < 0.02:
                        gpu.pop(name, None)
            counts[host] = chance.choice([0, 1, 2, 12]) if chance.random() < 0.1 else counts[host]
            away[host] = chance.randrange(15) if chance.random() < 0.03 else away[host] - 1
            if away[host] <= 0:
                heartbeats.append((host, START_MS + step * STEP_MS, [dict(gpu) for gpu in gpus[: counts[host]]]))
    return heartbeats


def written_and_reported(seed, every_ms):
    chance, stored, unchanged, reported = random.Random(seed), Stored(), Unchanged(every_ms), defaultdict(list)
    heartbeats = rest = history(chance)
    while rest:
        size, most = chance.choice([1, 3, 20]), chance.choice([2, 200])
        assert write_batches([batch_of(rest[:size])], unchanged, stored, most)
        rest = rest[size:]
    write_batches([batch_of([], first_ms=START_MS + 10**7)], unchanged, stored)  # a tick, long after
    for host, at_ms, gpus in heartbeats:
        for number, gpu in enumerate(gpus):
            for name, value in gpu.items():
                reported[host, number, name.replace("replays", "replays_total")].append((at_ms, value))
    return stored.series, reported


@pytest.mark.parametrize("seed", range(4))
def test_every_point_is_written_once_and_in_order(seed):
    written, reported = written_and_reported(seed, 0)
    assert written == reported


@pytest.mark.parametrize("seed", range(8))
def test_only_points_between_two_of_the_same_value_are_left_out(seed):
    written, reported = written_and_reported(seed, EVERY_MS)
    assert written.keys() == reported.keys()
    for key, samples in reported.items():
        assert written[key] == [sample for sample in samples if sample in written[key]]
        assert (written[key][0], written[key][-1]) == (samples[0], samples[-1])
        for (from_ms, before), (to_ms, after) in pairwise(written[key]):
            if between := [value for at_ms, value in samples if from_ms < at_ms < to_ms]:
                assert {*between, after} == {before}
                assert max(at_ms for at_ms, _ in samples if at_ms < to_ms) - from_ms < EVERY_MS
    assert sum(map(len, written.values())) < 0.85 * sum(map(len, reported.values()))


def steady(steps, hosts=("a",)):
    return [(host, START_MS + step * STEP_MS, [{"pcie_width": 16}]) for step in steps for host in hosts]


def test_steady_hosts_are_written_once_a_period_and_not_all_at_once():
    stored, hosts = Stored(), [f"h{n}" for n in range(60)]
    write_batches([batch_of(steady(range(13), hosts))], Unchanged(EVERY_MS), stored, 1000)
    assert {len(samples) for samples in stored.series.values()} == {3}
    assert len({samples[1] for samples in stored.series.values()}) == EVERY_MS / STEP_MS


@pytest.mark.parametrize("loss", ["refusal", "rebalance"])
def test_a_host_is_written_whole_when_the_database_may_lack_its_value(loss):
    stored, unchanged = Stored(), Unchanged(240_000)
    stored.outcome = "refused" if loss == "refusal" else "written"
    write_batches([batch_of(steady([0]))], unchanged, stored)
    if loss == "rebalance":
        unchanged.forget_partition(0)
    write_batches([batch_of(steady([1]))], unchanged, after := Stored())
    assert after.series == {("a", 0, "pcie_width"): [(START_MS + STEP_MS, 16)]}


def test_no_series_goes_back_in_time():
    stored, unchanged = Stored(), Unchanged(EVERY_MS)
    for times in ([5, 5, 3, 6], [4, 6, 7]):
        heartbeats = [("a", START_MS + at, [{"power_w": len(times) * 10 + n}]) for n, at in enumerate(times)]
        write_batches([batch_of(heartbeats)], unchanged, stored)
    assert stored.series["a", 0, "power_w"] == [(START_MS + 5, 42), (START_MS + 6, 43), (START_MS + 7, 32)]


def test_a_goodbye_in_the_same_millisecond_takes_no_point_away():
    write_batches([batch_of([*steady([0]), ("a", START_MS, [])])], Unchanged(0), stored := Stored())
    assert stored.series == {("a", 0, "pcie_width"): [(START_MS, 16)]}


@pytest.mark.parametrize(("ends_at_offset", "expected"), [(None, [4]), (1, [2, 2])])
def test_partitions_share_a_request_unless_the_database_may_have_one_already(ends_at_offset, expected):
    batches = [batch_of(steady([0], "ab"), 0, ends_at_offset=ends_at_offset), batch_of(steady([0], "cd"), 1)]
    write_batches(batches, Unchanged(0), stored := Stored())
    assert stored.heartbeats_a_request == expected


def test_requests_for_different_hosts_do_not_wait_for_each_other():
    together = threading.Barrier(REQUESTS_AT_ONCE, timeout=30)

    class Slow(Stored):
        def write(self, points):
            together.wait()
            return super().write(points)

    assert write_batches([batch_of(steady([0], "abcdefgh"))], Unchanged(0), stored := Slow(), 1)
    assert len(stored.series) == 8


def test_a_hosts_next_request_waits_for_the_answer_to_its_last():
    stored, answers = Stored(), iter(["refused", "written"])

    def write(points):
        stored.outcome = next(answers)
        return Stored.write(stored, points)

    stored.write = write
    write_batches([batch_of(steady([0, 1]))], Unchanged(240_000), stored, 1)
    assert stored.series == {("a", 0, "pcie_width"): [(START_MS + STEP_MS, 16)]}


def test_a_stop_during_any_request_leaves_the_batch_unwritten():
    class Stopping(Stored):
        def write(self, points):
            return "stopped" if b"b" in points.hosts else "written"

    assert not write_batches([batch_of(steady([0], "abc"))], Unchanged(0), Stopping(), 1)


def test_a_record_is_decoded_only_if_more_than_its_values_changed(monkeypatch):
    decoded, decode, reader = [], codec.decode, records.ValueReader()
    monkeypatch.setattr(codec, "decode", lambda *given: decoded.append(power) or decode(*given))
    for power, host, gpus in ((1, "h0", 2), (2, "h0", 2), (3, "h1", 2), (4, "h0", 3), (5, "h0", 3)):
        gauges, counters = packed_gpus([{"power_w": power, "pcie_replays": power}] * gpus)
        record = codec.encode(Heartbeat(host=host, ts=power, gauges=gauges, counters=counters))
        assert reader.read(b"h0", record) == (host.encode(), gauges + counters)
    assert decoded == [1, 3, 4]


def test_values_of_a_later_version_give_the_series_that_are_known():
    gauges, counters = packed_gpus([{"power_w": 500, "pcie_replays": 2}])
    later = bytes([9, len(gauges) // 4 + 1, len(counters) // 8]) + gauges + bytes(4)
    record, reader = codec.encode(Heartbeat(host="h0", gauges=later, counters=counters)), records.ValueReader()
    assert [reader.read(b"h0", record) for _ in range(2)] == [(b"h0", gauges + counters)] * 2


def test_settings_that_would_let_a_series_vanish_from_prometheus_are_refused():
    assert msgspec.convert({"gather_seconds": 60, "unchanged_seconds": 180}, Monitoring).gather_seconds == 60
    with pytest.raises(msgspec.ValidationError, match="gather_seconds and unchanged_seconds may add up to 240"):
        msgspec.convert({"gather_seconds": 61, "unchanged_seconds": 180}, Monitoring)
