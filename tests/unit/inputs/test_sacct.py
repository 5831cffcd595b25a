"""The output of sacct, and the jobs that it gives to faults from the past."""

import json
import math
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fleethealth.inputs.sacct import read_runs
from fleethealth.replay.job_matching import with_jobs
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.inventory import Inventory, ListedHost
from fleethealth.schemas.job_runs import Run
from fleethealth.schemas.reports import Signal
from fleethealth.schemas.times import parse_zone
from support.in_process import run

RECORDINGS = Path(__file__).parents[2] / "recordings"
CASE = RECORDINGS / "cases" / "history-sacct"
BERLIN = parse_zone("Europe/Berlin", "zone")
HEADER = "JobID|User|Start|End|State|NodeList\n"
FIRST_TS = 1_798_706_116
# Each job, its hosts, and its start and end in seconds after the first began.
RECORDED = [
    ("1", "n[1-3]", 0, 2), ("2", "n1", 2, 5), ("2", "n1", 2, 5), ("4", "n1", 5, 7), ("4", "n[2-3]", 5, 7),
    ("6", "n2", 7, 9), ("6", "n2", 10, 12),
]  # fmt: skip


def recorded(name):
    return read_runs(RECORDINGS / "sacct" / name, BERLIN, print)


@pytest.fixture
def read(tmp_path):
    def read(text, zone=UTC):
        (path := tmp_path / "sacct.txt").write_bytes(text.encode())
        return read_runs(path, zone, print)

    return read


def ts(text):
    return datetime.fromisoformat(f"{text}Z").timestamp()


@pytest.mark.parametrize(
    "name",
    "parsable2 parsable semicolons commas long-delimiter fixed left elapsed names allocations json seconds "  # noqa: SIM905
    "offset".split(),
)
def test_every_form_gives_the_same_runs(name):
    *ended, running = sorted(recorded(name), key=lambda each: (each.start_ts, each.hosts))
    assert [(each.job, each.hosts, each.start_ts - FIRST_TS, each.end_ts - FIRST_TS) for each in ended] == RECORDED
    assert (running.job, running.hosts, running.owner) == ("10", "n[1,3]", "root")
    assert running.end_ts == math.inf or (name in ("elapsed", "json") and running.end_ts > running.start_ts)
    assert [each.job for each in ended if each.has_failed] == ([] if name in ("elapsed", "names") else ["1"])


def test_newer_json_raw_ids_and_jobs_that_never_started():
    newer = recorded("json-24.11")
    assert [each.job for each in newer] == ["1", "2", "2", "4", "4", "6", "6", "10"]
    assert [each.job for each in newer if each.has_failed] == ["1"]
    assert recorded("raw")[0] == Run("1", "0", "n[1-3]", FIRST_TS, FIRST_TS + 2, has_failed=False)
    assert [each.job for each in recorded("by-id")] == ["10"]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("noheader", "Leave out --noheader"),
        ("default", "no column NodeList or Start or End"),
        ("narrow", "no header row"),
        ("relative", "line 2: Start: '09:35:16' could mean more than one date.*SLURM_TIME_FORMAT"),
        ("spelled", "line 2: Start: 'Thu Dec 31 09:35:16' could mean"),  # sacct has cut its year off
        ("all", "line 2: it does not fit the .* --delimiter"),  # its name holds a bar, in two columns
    ],
)
def test_output_that_cannot_be_used_says_how_to_save_it(name, complaint):
    with pytest.raises(BadInput, match=f"{name}.*{complaint}"):
        recorded(name)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (HEADER, "no job that ran"),
        (HEADER + "x|a|1|2|FAILED|n1", "line 2: JobID: 'x'"),
        (HEADER + "12345678901+|a|1|2|FAILED|n1", "line 2: JobID: .* cut it"),
        (HEADER + "7|a|1|2|FAILED|n[1-", "line 2: NodeList"),
        (HEADER + "7|a|1|2|FAILED|n[3-1]", "line 2: NodeList"),
        (HEADER + "7|a|01/02/2026 10:00|2|FAILED|n1", "line 2: Start: .* more than one date"),
        (HEADER + "7|a|46370.33|46370.5|FAILED|n1", "line 2: Start: .* count of days"),
        (HEADER + "7|a|1", "line 2: it does not fit"),
        ("JobID|Start|Elapsed|NodeList\n7|1|soon|n1", "line 2: Elapsed"),
        ('{"jobs": [{"job_id": "x"}]}', r"sacct --json.*jobs\[0\].job_id"),
    ],
)
def test_a_bad_row_is_named(read, text, complaint):
    with pytest.raises(BadInput, match=complaint):
        read(text)


def test_cut_columns_give_only_what_is_certain(read, capsys):
    def line(*cells):
        return b" ".join(cell.encode().rjust(width) for cell, width in zip(cells, widths, strict=True)).decode()

    widths = (12, 6, 9, 5, 5, 10, 15)
    rows = [
        ("JobID", "JobNam", "User", "Start", "End", "State", "NodeList"),
        ["-" * width for width in widths],
        ("123456789_1+", "größ", "longuser+", "10", "20", "OUT_OF_ME+", "gpu-[001-004,0+"),
        ("12345678.ex+", "", "", "10", "20", "COMPLETED", "a1,b[1-2],c100+"),
        ("8", "", "b", "10", "20", "CANCELLED+", "long-name-[001+"),
        ("9", "", "b", "None", "20", "CANCELLED+", "None assigned"),
    ]
    runs = read("\n".join(line(*row) for row in rows))
    assert [(each.job, each.owner, each.hosts, each.has_failed) for each in runs] == [
        ("123456789", "longuser+", "gpu-[001-004]", True),
        ("12345678", None, "a1,b[1-2]", False),
        ("8", "b", "", False),
    ]
    assert "cut the NodeList of 3 jobs" in capsys.readouterr().out


def test_a_spreadsheets_file_and_joined_months(read):
    sheet = '\ufeffDecember;;;;\r\n\r\n"Job ID";user;START;End;Node List\r\n'
    sheet += '7;ann;14.12.2026 08:00;14.12.2026 09:00;"n[1,3]"\r\n'
    assert read(sheet + ";;;;\r\nTotal;1;;;\r\n") == [
        Run("7", "ann", "n[1,3]", ts("2026-12-14T08:00"), ts("2026-12-14T09:00"), has_failed=False)
    ]
    joined = f"{HEADER}7|a|10|Unknown|RUNNING|n1\n{HEADER}7|a|10|99|FAILED|n1\n"
    assert [each.end_ts for each in read(joined)] == [99]


def test_elapsed_stands_in_for_either_end(read):
    assert read("JobID|Start|Elapsed|Suspended|NodeList\n7|100|1-02:03:04|01:00|n1")[0].end_ts == 100 + 93_784 + 60
    assert read("JobID|End|Elapsed|NodeList\n7|100|00:00:30|n1")[0].start_ts == 70


def test_the_hour_that_the_clocks_repeat_is_taken_whole(read):
    (only,) = read(HEADER + "7|a|2026-10-25T02:40:00|2026-10-25T02:10:00|FAILED|n1", BERLIN)
    assert (only.start_ts, only.end_ts) == (ts("2026-10-25T00:40"), ts("2026-10-25T01:10"))


def ran(job, start_ts, end_ts, *, failed=False, hosts="h1"):
    return Run(job, f"owner-{job}", hosts, start_ts, end_ts, failed)


@pytest.mark.parametrize(
    ("runs", "job"),
    [
        ([ran("a", 0, 5000)], "a"),
        ([ran("a", 0, 950)], "a"),  # it had just ended
        ([ran("a", 0, 900)], None),
        ([ran("a", 1001, 5000)], None),
        ([ran("a", 0, 5000, hosts="h2")], None),
        ([ran("a", 0, 5000), ran("a", 500, 5000)], "a"),  # two tasks of an array
        ([ran("a", 0, 5000), ran("b", 0, 5000, failed=True)], None),
        ([ran("a", 0, 5000), ran("b", 0, 1005)], None),
        ([ran("a", 0, 5000), ran("b", 0, 1005, failed=True)], "b"),
        ([ran("a", 0, 1005, failed=True), ran("b", 0, 1090, failed=True)], None),
        ([ran("a", 0, 997, failed=True), ran("b", 998, 5000)], "a"),
        ([ran("a", 0, 950, failed=True), ran("b", 0, 5000)], None),
        ([ran("a", 0, 990, failed=True), ran("b", 991, 1002, failed=True)], "b"),
    ],
)
def test_a_programs_fault_gets_a_job_only_where_that_is_plain(runs, job):
    matched = with_jobs([Signal("h1", "app_fault", ts=1000)], runs, Inventory())
    assert [(each.job, each.owner) for each in matched.signals] == [(job, job and f"owner-{job}")]
    assert matched.summary.startswith(f"{job is None:d} of 1 fault could not be matched to a job")


def test_kinds_names_and_jobs_that_are_given():
    signals = [
        Signal("H1.example.org", "off_bus", ts=1),
        Signal("H1.example.org", "memory_ecc", ts=2, code="94"),
        Signal("H1.example.org", "app_fault", ts=3, job="b"),
        Signal("H1.example.org", "thermal", ts=4),
        Signal("other", "dead", ts=5),
    ]
    runs = [ran("a", 0, 9), ran("b", 0, 9), ran("c", 0, 9, hosts="n[7-8]")]
    matched = with_jobs(signals, runs, Inventory([ListedHost("other", 0, aliases=("n7",))]))
    assert sorted((each.ts, each.owner or "") for each in matched.signals) == [
        (1, "owner-a"), (1, "owner-b"), (2, ""), (3, "owner-b"), (4, ""), (5, "owner-c"),
    ]  # fmt: skip
    assert matched.summary == "1 of 3 faults could not be matched to a job; for 1 of them, several jobs shared the host"


def verdicts(done):
    assert done.status == 0, done.err
    return sorted((each["rule"], each["subject"]) for each in done.records if each["type"] == "verdict")


def test_a_hard_fault_explains_every_job_on_its_host_and_counts_once(tmp_path):
    faults = [("h0", "off_bus"), *((f"h{n}", "app_fault") for n in range(1, 10))]
    lines = (json.dumps({"ts": 1000 + n, "host": host, "kind": kind}) for n, (host, kind) in enumerate(faults))
    (tmp_path / "signals.jsonl").write_text("\n".join(lines))
    rows = ("1|a|0|1020|FAILED|h[0-3]", "2|b|0|1020|FAILED|h[0,4-6]", "3|c|0|1020|FAILED|h[7-9]")
    (tmp_path / "sacct").write_text(HEADER + "\n".join(rows))
    done = run("replay", tmp_path / "signals.jsonl", "--jobs", tmp_path / "sacct", "--json")
    assert verdicts(done) == [("hardware", "h0"), ("job", "3")]
    assert not [each for each in done.records if each["type"] == "repeats"]


def test_a_monitors_fault_is_no_jobs_and_a_log_takes_its_year_from_the_jobs(tmp_path):
    line = "Mar  3 10:00:00 h{} kernel: NVRM: Xid (PCI:0000:1b:00): 31, pid=1, name={}, Ch 00000008\n"
    (tmp_path / "sacct").write_text(HEADER + "7|a|2021-03-03T09:00:00|2021-03-03T10:00:05|FAILED|h[1-3]")
    for process, expected in (("python", [("job", "7")]), ("nvidia-smi", [])):
        (tmp_path / "syslog").write_text("".join(line.format(n, process) for n in (1, 2, 3)))
        assert verdicts(run("replay", tmp_path / "syslog", "--jobs", tmp_path / "sacct", "--json")) == expected


def test_records_that_do_not_line_up_are_noticed(tmp_path):
    def replay(text, *options):
        (tmp_path / "sacct").write_text(text)
        return run("replay", CASE / "logs", "--jobs", tmp_path / "sacct", *options)

    text = (CASE / "sacct.txt").read_text()
    aligned = replay(text)
    assert (aligned.err, "3 of 14 faults could not be matched to a job\n" in aligned.out) == ("", True)
    later = re.sub(r"T(\d\d)", lambda hour: f"T{int(hour[1]) + 1:02}", text)
    assert "jobs keep ending just 1 h after the faults" in replay(later).err
    assert "do not line up" in replay(later).out
    assert replay(later, "--jobs-zone", "Europe/Berlin") == aligned
    in_utc = replay(later, "--logs-zone", "UTC-1", "--json")
    assert {("job", "1234"), ("machine", "gpu-005")} <= set(verdicts(in_utc))
    assert "no fault came while a job ran" in replay(text.replace("-12-", "-11-")).err
    assert "named alike" in replay(text.replace("gpu-", "node")).err
    assert "--jobs-zone: 'Mars/Olympus' is not a time zone" in replay(text, "--jobs-zone", "Mars/Olympus").err
