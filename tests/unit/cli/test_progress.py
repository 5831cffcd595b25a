import gzip
import subprocess
import sys
from pathlib import Path

import pytest

from fleethealth.infra import progress
from support.in_process import run
from support.terminal import bars_at_once, left_on_screen, run_on_terminal

ROOT = Path(__file__).parents[3]
FAULT = "2026-03-14T09:00:{:02}+00:00 gpu-{} kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    Path("logs/kern.log").write_text(FAULT.format(1, 1) + FAULT.format(2, 2))
    Path("logs/old.log.gz").write_bytes(gzip.compress(FAULT.format(3, 3).encode() * 500))
    Path("logs/picture.png").write_bytes(b"\x89PNG\0\1\2" * 100)
    Path("job.out").write_text("[rank3]: torch.OutOfMemoryError: CUDA out of memory.\n")
    Path("bad.csv").write_text("ts,host,kind\n1,gpu-1,off_bus\n2,gpu-1,no_such_kind\n")


@pytest.mark.parametrize(
    ("arguments", "bars"),
    [
        (["parse", "logs"], ["Finding logs", "Reading logs: 100%"]),
        (["replay", "logs"], ["Reading logs: 100%", "Replaying: 100%"]),
        (["replay", ROOT / "app/eight-hosts/signals.jsonl", "--json"], ["Reading signals", "Replaying: 100%"]),
        (["replay", "bad.csv"], ["Reading signals"]),
        (["diagnose", "job.out"], ["Reading the job's output: 100%", "Weighing the evidence: 00:00"]),
        (["diagnose", ROOT / "tests/recordings/gloo/hang"], ["Reading dumps: 100%"]),
    ],
)
def test_only_a_terminal_gets_bars_and_they_leave_nothing_behind(arguments, bars):
    watched = run_on_terminal(*arguments)
    with bars_at_once():
        piped = run(*arguments)

    assert [bar for bar in bars if bar not in watched.err] == []
    assert (watched.status, watched.out) == (piped.status, piped.out)
    assert left_on_screen(watched.err) == piped.err.splitlines()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_lines_that_are_printed_while_a_bar_shows_stay_whole(flags):
    piped = run("parse", "logs", *flags)

    screen = left_on_screen(run_on_terminal("parse", "logs", *flags, with_stdout=True, size=(24, 600)).err)

    assert sorted(screen) == sorted((piped.out + piped.err).splitlines())


def test_a_terminal_that_tells_no_size_gets_bars_too():
    assert "Reading logs: 100%" in run_on_terminal("parse", "logs", size=(0, 0)).err


def test_with_no_bar_a_loop_is_left_as_it_is():
    items = iter("abc")
    with progress.showing():
        assert progress.counted(items, "Reading", "letters") is items


def test_neither_the_agent_nor_a_piped_command_loads_the_libraries():
    program = (
        "import sys, fleethealth.cli, fleethealth.producers.agent.agent; fleethealth.cli.main(['parse', 'logs']);"
        "print({'tqdm', 'shtab', 'rich'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)

    assert done.stdout.endswith("signals\nset()\n")
