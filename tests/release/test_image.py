"""The Dockerfile, built and run by buildah on a stand-in for its base. This needs root, and no engine or registry."""

import os
from functools import partial

import pytest

from support.base_image import base_archive
from support.programs import need_program, output_of
from support.release import assert_is_pinned, assert_played_to_its_end

AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def run(clone, tmp_path_factory):
    """Runs a program in the image, as the image's own user, with no network but a loopback of its own."""
    if os.geteuid():
        pytest.skip("building the image needs root")
    folder = tmp_path_factory.mktemp("image")
    command = (need_program("buildah"), "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run")
    buildah = partial(output_of, *command)
    base = buildah("from", "scratch").strip()
    buildah("add", base, base_archive(), "/")
    variables = (f"PIP_CERT={AUTHORITIES}", f"REQUESTS_CA_BUNDLE={AUTHORITIES}", "PATH=/usr/sbin:/usr/bin")
    buildah("config", *(f"--env={each}" for each in variables), base)
    buildah("commit", "--rm", "--disable-compression", base, "localhost/base")
    options = ("--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base", "--tag=localhost/fleethealth")
    # The build trusts the authorities that this machine does, for a package mirror that has its own.
    trust = f"--volume={AUTHORITIES}:{AUTHORITIES}:ro"
    buildah("build", *options, trust, f"--file={clone}/infra/docker/Dockerfile", clone)
    container = buildah("from", "--pull-never", "localhost/fleethealth").strip()
    offline = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    yield partial(output_of, *offline, *command, "run", "--isolation=chroot", container, "--")
    buildah("rm", "--all")
    buildah("rmi", "--all")


def test_it_has_the_pinned_versions(run):
    assert_is_pinned(run)


def test_the_demo_runs_as_its_own_user_with_no_network(run):
    assert run("id").startswith("uid=10001(fleethealth) gid=10001(fleethealth)")
    assert run("python", "-c", "import socket; print(*dict(socket.if_nameindex()).values())").split() == ["lo"]
    assert_played_to_its_end(run("fleethealth", "demo"))
