"""The two releases, and how to tell which of them a process has loaded."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from fleethealth.infra.processes import Child

OLD, NEW = "43486aa", "working tree"
_REPOSITORY = Path(__file__).parents[2]
# The process itself says where its code came from, so a wrong path or a shadowing folder would show.
_LAUNCHER = """\
import os, pathlib, runpy, sys, fleethealth
pathlib.Path(sys.argv.pop(1), str(os.getpid())).write_text(os.path.dirname(fleethealth.__file__))
runpy.run_module("fleethealth", run_name="__main__", alter_sys=True)
"""


class Releases:
    def __init__(self, folder: Path) -> None:
        self._folder, self._witnessed = folder, folder / "loaded-from"
        self._pythons = {OLD: str(folder / "old-venv/bin/python"), NEW: sys.executable}
        self._started: list[tuple[Child, str]] = []

    def install_old(self) -> None:
        self._witnessed.mkdir(parents=True)
        (source := self._folder / "old-source").mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=_git("archive", OLD), check=True)
        subprocess.run(["uv", "venv", "-q", "--python", sys.executable, self._folder / "old-venv"], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "--python", self._pythons[OLD], f"{source}[server]"], check=True)

    def process(self, release: str, role: str, *arguments: object) -> Child:
        name = f"{role}-{len(self._started)}-{'old' if release == OLD else 'new'}"
        argv = [self._pythons[release], "-P", "-c", _LAUNCHER, self._witnessed, role, *arguments]
        environ = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("FLEETHEALTH_", "PYTHON")) and not key.lower().endswith("_proxy")
        }
        child = Child(name, list(map(str, argv)), self._folder / "logs" / f"{name}.log", environ, self._folder)
        self._started.append((child, release))
        return child

    def ran(self) -> list[tuple[str, str, str]]:
        """Each process's name, the release that it was meant to run, and the one whose source it loaded."""
        names = _git("ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.py").decode().split("\0")
        blobs = {
            OLD: set(_git("ls-tree", "-r", "--format=%(objectname)", OLD).decode().split()),
            NEW: {_blob_id(path) for name in names if (path := _REPOSITORY / name).is_file()},
        }
        packages = {int(path.name): path.read_text() for path in self._witnessed.iterdir()}
        release_of = {}
        for package in set(packages.values()):
            loaded = {_blob_id(path) for path in Path(package).rglob("*.py")}
            release_of[package] = " and ".join(release for release in blobs if loaded <= blobs[release])
        return [(c.name, meant, release_of.get(packages.get(c.pid)) or "unknown code") for c, meant in self._started]


def _blob_id(path: Path) -> str:
    body = path.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest()


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", "-C", _REPOSITORY, *arguments])
