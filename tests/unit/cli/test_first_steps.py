"""Mistakes that are easy to make while setting up tokens and TLS."""

import socket
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

from fleethealth.cli import main


@pytest.mark.parametrize(("mode", "is_warned"), [(0o644, True), (0o640, False)])
def test_a_token_that_goes_to_a_public_file_is_warned_of(tmp_path, capsys, mode, is_warned):
    with (path := tmp_path / "gpu-1.token").open("w") as file, redirect_stdout(file):
        path.chmod(mode)
        assert main(["token", "issue", "gpu-1", "--key-file", str(tmp_path / "keys.json")]) == 0

    assert ("chmod 600" in capsys.readouterr().err, len(path.read_text().split())) == (is_warned, 1)


def test_up_names_a_missing_certificate_before_it_starts_anything(tmp_path, monkeypatch):
    for name in ("CERTIFICATE", "KEY"):
        monkeypatch.setenv(f"FLEETHEALTH_HTTP_TLS_{name}", str(tmp_path / "none.pem"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--data-dir", tmp_path / "data", "--kafka-port", str(taken.getsockname()[1])]
        done = subprocess.run([sys.executable, "-m", "fleethealth", "up", *flags], capture_output=True, text=True)

    assert (done.returncode, "none.pem" in done.stderr, (tmp_path / "data/logs").exists()) == (2, True, False)


def test_token_issue_says_when_it_makes_a_new_key(tmp_path, capsys):
    for is_new in (True, False):
        assert main(["token", "issue", "gpu-1", "--key-file", str(tmp_path / "keys.json")]) == 0
        out, err = capsys.readouterr()
        assert (len(out.split()), "Made a new key in" in err) == (1, is_new)
