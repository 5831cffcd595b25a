"""What mmdebstrap needs to reach the Debian mirror that this machine uses."""

import platform

import pytest

from support.programs import output_of


def debian_mirror():
    """This machine's release, and the address of its mirror."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    targets = output_of("apt-get", "indextargets", "--format", "$(ORIGIN)|$(CODENAME)|$(REPO_URI)").splitlines()
    mirror = next((line.split("|")[2] for line in targets if line.startswith(f"Debian|{release}|")), None)
    if not mirror:
        pytest.skip("apt knows no Debian mirror: this needs a Debian machine on which `apt-get update` has run")
    return release, mirror


def proxy_options():
    proxies = output_of("apt-config", "dump", "--no-empty", "Acquire::http", "Acquire::https")
    return [f"--aptopt={line}" for line in proxies.splitlines()]
