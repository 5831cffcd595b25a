"""One log, in every form in which it may be saved."""

import bz2
import lzma
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fleethealth.producers.agent.kernel import blocks
from fleethealth.producers.agent.kernel.lines import Calendar, split_line
from fleethealth.producers.agent.kernel.saved import SavedLogs
from fleethealth.schemas.settings import Agent
from support import date_names
from support.host import XID_79
from support.in_process import run

FORMS = Path(__file__).parents[2] / "recordings" / "forms"
CALENDAR = Calendar(datetime(2027, 1, 2, tzinfo=UTC).timestamp())


def faults(path):
    return [sighted.event for _, sighted in SavedLogs(Agent(), CALENDAR).events(path) if sighted.event.signal]


@pytest.fixture
def faults_in(tmp_path):
    def of(*lines):
        (tmp_path / "log").write_text("\n".join(lines))
        return faults(tmp_path / "log")

    return of


@pytest.mark.parametrize("name", sorted(path.name for path in FORMS.iterdir()))
def test_every_mode_of_dmesg_and_journalctl(name):
    found = faults(FORMS / name)
    assert {(event.signal, event.pci[:10]) for event in found} == {("off_bus", "0000:1b:00")}
    assert run("parse", FORMS / name)[::2] == (0, "")
    if name in ("dmesg-notime", "journal-cat"):
        assert len(found) == 3, "with no times, nothing is folded"
        return
    first, second = found
    has_host = name.startswith("journal") and "no-hostname" not in name
    assert first.host == second.host == ("gpu-1" if has_host else None)
    if name == "dmesg-delta":
        assert second.uptime - first.uptime == pytest.approx(172994.75)
    elif first.ts is None:
        assert first.uptime == 9005.5
        # Only its boot sets the journal's second fault apart.
        assert second.uptime == {"dmesg-raw": None}.get(name, 9010 if name.startswith("journal") else 182000.25)
    elif name.startswith("journal"):
        assert (first.ts, second.ts) == (1773059005, pytest.approx(1773231999.75, abs=1))
    else:
        assert second.ts - first.ts == pytest.approx(172994.75, abs=60 if name[6:] in ("human", "colour") else 1)


@pytest.mark.parametrize("name", ["dmesg-delta", "dmesg-json", "journal-export", "journal-verbose", "journal-short"])
def test_it_does_not_matter_where_a_block_ends(name, tmp_path, monkeypatch):
    whole = list(SavedLogs(Agent(), CALENDAR).events(FORMS / name))
    for size in range(200, 260, 7):
        monkeypatch.setattr(blocks, "_CHUNK_BYTES", size)
        assert list(SavedLogs(Agent(), CALENDAR).events(FORMS / name)) == whole


@pytest.mark.parametrize("pack", [lzma.compress, bz2.compress, lambda data: data.replace(b"\n", b"\r")])
def test_other_ways_to_store_it(tmp_path, pack):
    (tmp_path / "log").write_bytes(pack((FORMS / "journal-short").read_bytes()))
    assert faults(tmp_path / "log") == faults(FORMS / "journal-short")


@pytest.mark.parametrize("name", ["dmesg-ctime", "journal-json", "journal-json-pretty", "journal-verbose"])
@pytest.mark.parametrize(("clean", "pasted"), [("NVRM: Xid", "NVRM:\xa0Xid"), ("\n", " \n")])
def test_a_log_that_was_pasted(tmp_path, name, clean, pasted):
    (tmp_path / "log").write_text((FORMS / name).read_text().replace(clean, pasted))
    assert faults(tmp_path / "log") == faults(FORMS / name)


def test_a_journal_as_one_array_is_refused_with_what_to_do(tmp_path):
    (tmp_path / "log").write_text(f"[{','.join((FORMS / 'journal-json').read_text().splitlines())}]")
    done = run("parse", tmp_path / "log")
    assert (done.status, "jq -c" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("prefix", "month"),
    [
        ("Mär 09 04:10:20 n1 kernel:", 3),
        ("avril 09 04:10:20 n1 kernel:", 4),
        ("juil. 09 04:10:20 n1 kernel:", 7),
        ("мая 09 04:10:20 n1 kernel:", 5),
        ("marras 09 04:10:20 n1 kernel:", 11),
        ("čec 09 04:10:20 n1 kernel:", 7),
        (" 3月 09 04:10:20 n1 kernel:", 3),
        ("10월 09 04:10:20 n1 kernel:", 10),
        ("Thg 11 09 04:10:20 n1 kernel:", 11),
        ("Mo 2026-03-09 08:10:20 +04 n1 kernel:", 3),
        ("[mar giu  9 04:10:20 2026]", 6),
        ("[Mo,  9. Mär 2026, 04:10:20]", 3),
        ("[lun.  9 févr. 04:10:20 2026]", 2),
        ("[月  3月  9 04:10:20 2026]", 3),
        ("[pon  9 lis 04:10:20 2026]", 11),
        ("[pet  9 lis 04:10:20 2026]", 10),
        ("[ 9. Okt 04:10]", 10),
        ("[12月 9 04:10]", 12),
    ],
)
def test_dates_in_other_languages(prefix, month):
    line = split_line(f"{prefix} {XID_79}", CALENDAR)
    assert (line.message, f"{datetime.fromtimestamp(line.ts, UTC):%F %R}") == (XID_79, f"2026-{month:02}-09 04:10")


def test_the_names_of_months_are_those_that_babel_has():
    assert date_names.FILE.read_text("utf-8") == date_names.as_toml()


@pytest.mark.parametrize(
    "form",
    [
        "{host}: [ 500.100000] {xid}",
        "{host}: [Mon Mar  9 04:10:20 2026] {xid}",
        "{host}: Mar 09 04:10:20 localhost kernel: {xid}",
        "loghost: Mar 09 04:10:20 {host} kernel: {xid}",
        "{host}: {xid}",
        "{host}: kern:     err: [2026-03-09T11:02:03.120450001Z]: {xid}",
        '{host}: {{"MESSAGE": "{xid}"}}',
        "logs/{host}/dmesg.txt:77:[ 500.100000] {xid}",
        "---------------\n{host}\n---------------\n[ 500.100000] {xid}",
        "[1] 12:00:00 [SUCCESS] root@{host}:22\n[ 500.100000] {xid}",
        "{host} | CHANGED | rc=0 >>\n[ 500.100000] {xid}",
        "{host}\t[ 500.100000] {xid}",
        "{host} | [Mon Mar  9 04:10:20 2026] {xid}",
        "[{host}] out: [ 500.100000] {xid}",
        "==> logs/{host}/dmesg <==\n[ 500.100000] {xid}",
        "=== {host} ===\n--- dmesg ---\n[ 500.100000] {xid}",
        "### Host: {host}\n[ 500.100000] {xid}",
    ],
)
def test_output_gathered_from_many_hosts(faults_in, form):
    found = faults_in(*(form.format(host=host, xid=XID_79) for host in ("n1", "n2")))
    assert [(event.host, event.text) for event in found] == [("n1", XID_79), ("n2", XID_79)]


def test_nothing_is_folded_across_a_title_that_may_be_a_hosts(faults_in):
    found = faults_in(*(f"=== {name} ===\n[Mon Mar  9 04:10:20 2026] {XID_79}" for name in ("n1", "alder", "birch")))
    assert [event.host for event in found] == ["n1", None, None]


def test_hosts_whose_output_was_the_same_each_have_the_fault(faults_in):
    found = faults_in("-" * 15, "n[1-2] (2)", "-" * 15, XID_79)
    assert [event.host for event in found] == ["n1", "n2"]


def test_each_host_has_its_own_relative_times(faults_in):
    starts = ["n1: [Mar 9 10:12] a", "n2: [Mar11 07:55] b", "n1: [  +2.500000] c"]
    found = faults_in(*starts, f"n2: [  +1.000000] {XID_79}", f"n1: [ +10.000000] {XID_79}")
    assert [f"{datetime.fromtimestamp(event.ts, UTC):%d %T}" for event in found] == ["11 07:55:01", "09 10:12:12"]


@pytest.mark.parametrize("word", ["nvidia-nvswitch0", "bond0", "e1000e", "mce"])
def test_a_messages_first_word_is_not_a_host(word):
    assert split_line(f"{word}: [Hardware Error]: eth0 NIC Link is Down", CALENDAR).host is None


@pytest.mark.parametrize("prefix", ["", "Xyz 09 04:10:20 n1 kernel: ", "[  +0.000006] ", "<pod/a> 09/03 ", "    "])
def test_nothing_is_folded_across_a_time_that_cannot_be_read(faults_in, prefix):
    assert [(event.signal, event.ts) for event in faults_in(*[prefix + XID_79] * 2)] == [("off_bus", None)] * 2


@pytest.mark.parametrize(
    "line", ["n1: user: warning: [2026-03-09T11:02:03Z]: ", "n1: Mar 09 04:10:20 n1 logger[7]: ", "[ 5.0] n1 sh[7]: "]
)
def test_a_programs_line_is_passed_over_behind_any_prefix(faults_in, line):
    assert faults_in(line + XID_79) == []
