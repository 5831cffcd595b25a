"""`diagnose --send`: reports what a job's output says about this host, for a Slurm epilog or a failed pod."""

import hashlib
import os
import pwd
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any

import msgspec
import tenacity

from fleethealth.cli.options import Options, print_note, settings_from
from fleethealth.inputs.job_files import read_evidence
from fleethealth.inputs.slurm_output import output_of_job
from fleethealth.producers.agent.uplink import Connection
from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.host_ranges import expand
from fleethealth.schemas.wording import printable
from fleethealth.streams.diagnosis.combined import diagnose
from fleethealth.streams.diagnosis.own_part import OwnPart, Sender, own_part
from fleethealth.streams.diagnosis.placement import HostList

READ_SECONDS = 20
_SEND_SECONDS = 10


def hand_in(options: Options, hosts: HostList) -> None:
    settings, environ = settings_from(options), os.environ
    job = options.job or environ.get("SLURM_ARRAY_JOB_ID") or environ.get("SLURM_JOB_ID")
    if not job:
        raise BadInput("--send needs --job, or Slurm's SLURM_JOB_ID")
    names = [each for each in (settings.agent.host, socket.gethostname(), environ.get("SLURMD_NODENAME")) if each]
    nodes = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")  # 22.05 gives an epilog only the second
    if nodes and not hosts.hosts:
        hosts = HostList(expand(nodes))
    part, age_seconds = _read_apart(options.paths, hosts, Sender(names, options.own_output, options.trust))
    if part is None:
        print("The output shows no failure, so nothing was sent.")
        return
    run = (job, environ.get("SLURM_JOB_ID"), environ.get("SLURM_JOB_RESTART_COUNT"), part.code)
    fields = part._asdict() | {
        "id": "output-" + hashlib.blake2b(ascii(run).encode(), digest_size=8).hexdigest(),
        "job": job,
        "owner": options.owner or environ.get("SLURM_JOB_USER"),
        "age": age_seconds,
    }
    _send(Connection(settings, names[0]), fields)
    print(printable(f"Sent {part.kind} for {names[0]} and job {job}: {part.detail}"))


def _read_apart(paths: Sequence[Path], hosts: HostList, sender: Sender) -> tuple[OwnPart | None, float]:
    """In a process of its own, which can be given up if a file system hangs, and need not be root."""
    receiving, sending = get_context("fork").Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            _read(sending, paths, hosts, sender)
        finally:
            os._exit(0)
    sending.close()
    try:
        if not receiving.poll(READ_SECONDS):
            raise Unavailable(f"the output could not be read in {READ_SECONDS} s")
        result: tuple[OwnPart | None, float] | str = msgspec.json.decode(
            receiving.recv_bytes(1 << 20), type=tuple[OwnPart | None, float] | str
        )
    finally:
        os.kill(child, signal.SIGKILL)
    if isinstance(result, str):
        raise BadInput(result)
    return result


def _read(sending: "Pipe[Any, Any]", paths: Sequence[Path], hosts: HostList, sender: Sender) -> None:
    result: object
    try:
        _become_the_jobs_user()
        paths = paths or output_of_job(os.environ)
        evidence = read_evidence(paths, print_note)
        part = own_part(diagnose(evidence, hosts), evidence.output, hosts.hosts, sender)
        # By its last write, so that output which is sent again after a repair does not count against the mended host.
        written = max((path.stat().st_mtime for path in paths if path.is_file()), default=time.time())
        result = part, max(round(time.time() - written, 3), 0)
    except Exception as error:
        result = printable(str(error) or repr(error))
    sending.send_bytes(msgspec.json.encode(result))


def _become_the_jobs_user() -> None:
    """A job chooses its output's path, which could be a link to a file that only root may read."""
    if os.geteuid() == 0 and (uid := int(os.environ.get("SLURM_JOB_UID", 0))):
        gid = int(os.environ.get("SLURM_JOB_GID") or pwd.getpwuid(uid).pw_gid)
        os.setgroups([])
        with suppress(KeyError):
            os.initgroups(pwd.getpwuid(uid).pw_name, gid)
        os.setgid(gid)
        os.setuid(uid)


def _send(connection: Connection, fields: dict[str, Any]) -> None:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda answer: answer.status in (0, 429) or answer.status >= 500),
        wait=tenacity.wait_random(1, 3),
        stop=tenacity.stop_before_delay(_SEND_SECONDS),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )
    if retrying(connection.post, "signals", fields).status != 202:
        raise Unavailable("the gateway did not take it")
