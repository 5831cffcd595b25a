"""The printed script in a real bash, which is asked what it would offer at the end of a line."""

import subprocess

import pytest

from support.in_process import run
from support.programs import need_program

_ASK = """
source "$1"; shift
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
[[ $(complete -p fleethealth) =~ -F\\ ([^ ]+) ]] && "${BASH_REMATCH[1]}"
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("completion")
    (folder / "script").write_text(run("completion", "bash").out)
    (folder / "kern 1.log").touch()
    (folder / "kept").mkdir()
    return folder


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("rep", ["repair-topics", "replay", "report"]),
        ("rollout r", ["resume", "roll-back"]),
        ("drain gpu-1 --r", ["--reason", "--rung"]),
        ("drain gpu-1 --rung re", ["reboot", "reimage", "reset_gpu"]),
        ("parse ke", ["kept", "kern 1.log"]),
        ("replay script --json ker", ["kern 1.log"]),
        ("diagnose ker", ["kern 1.log"]),
        ("emit ker", ["kern 1.log"]),
        ("token issue --key-file ker", ["kern 1.log"]),
        ("up --data-dir ke", ["kept"]),
        ("cordon ke", []),
    ],
)
def test_bash_completes_commands_flags_choices_and_paths(folder, line, offered):
    command = [need_program("bash"), "--norc", "-c", _ASK, "bash", "./script", "fleethealth", *line.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)

    assert (sorted(filter(None, done.stdout.splitlines())), done.stderr) == (offered, "")


@pytest.mark.parametrize(("shell", "mark"), [("zsh", "#compdef fleethealth"), ("fish", "complete -c fleethealth")])
def test_other_shells_get_their_own_script(shell, mark):
    done = run("completion", shell)

    assert done.status == 0
    assert mark in done.out
    assert "repair-topics" in done.out
