"""A stand-in for `python:3.13-slim`, for machines that reach no image registry: the same Debian, with its Python."""

import tempfile
from pathlib import Path

from support.debian import debian_mirror, proxy_options
from support.programs import output_of

_RELEASE = "trixie"
_PACKAGES = "python3,python3-venv,python-is-python3,ca-certificates,netbase,tzdata"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_ARCHIVE = Path.home() / ".cache" / "fleethealth" / f"base-{_RELEASE}.tar"


def base_archive():
    """Its files, which are put together once."""
    if not _ARCHIVE.exists():
        _ARCHIVE.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_ARCHIVE.parent) as work:
            made, source = Path(work, "base.tar"), f"deb {debian_mirror()[1]} {_RELEASE} main"
            options = ["--variant=minbase", f"--include={_PACKAGES}", f"--keyring={_KEYRING}", *proxy_options()]
            output_of("mmdebstrap", *options, _RELEASE, made, source)
            made.rename(_ARCHIVE)
    return _ARCHIVE
