"""Names the rank or host behind a hung, crashed or slow job."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fleethealth.cli import failures
from fleethealth.cli.options import Commands, Options, command, print_json, print_note, settings_from, within
from fleethealth.infra import progress
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.wording import printable

if TYPE_CHECKING:
    from fleethealth.streams.diagnosis.placement import HostList


def register(commands: Commands) -> None:
    parser = command(commands, "diagnose", _diagnose, kafka=False)
    parser.add_argument(
        "paths",
        type=Path,
        nargs="*",
        metavar="PATH",
        help="a job's output, flight-recorder dumps, NCCL RAS answers, step times as CSV, or folders of them",
    )
    hosts = parser.add_mutually_exclusive_group()
    hosts.add_argument(
        "--hosts",
        metavar="FILE_OR_RANGE",
        help="the job's hosts in the order of their ranks, as a file or as a range such as gpu-[001-016]",
    )
    hosts.add_argument(
        "--job",
        metavar="ID",
        help="ask the scheduler for this job's hosts: a Slurm job's id, or NAMESPACE/NAME on Kubernetes",
    )
    parser.add_argument(
        "--ranks-per-host",
        type=within(int, 1, 1024),
        metavar="N",
        help="the number of ranks on each host of --hosts or --job",
    )
    parser.add_argument(
        "--kubeconfig",
        dest="scheduler.kubeconfig",
        metavar="FILE",
        help="reach Kubernetes with this kubeconfig, for --job",
    )
    parser.add_argument(
        "--slurm-conf", dest="scheduler.slurm_conf", metavar="FILE", help="reach Slurm with this slurm.conf, for --job"
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a web page that shows which rank waits for which"
    )
    sending = parser.add_argument_group("handing in a job's output")
    sending.add_argument(
        "--send",
        action="store_true",
        help="send what the output says about this host to the gateway, and always exit with 0",
    )
    sending.add_argument("--owner", metavar="USER", help="the user who owns the job (default: Slurm's SLURM_JOB_USER)")
    sending.add_argument(
        "--own-output", action="store_true", help="every line of the output came from this host, as in a pod's log"
    )
    sending.add_argument(
        "--trust", action="store_true", help="let a hardware error in the output count as much as one in the kernel log"
    )
    sending.add_argument(
        "--host", dest="agent.host", metavar="NAME", help="report under this name (default: this machine's name)"
    )
    sending.add_argument(
        "--url", help="the gateway's address (default: the `url` setting, or the gateway of `fleethealth up`)"
    )
    sending.add_argument("--token-file", metavar="FILE", help="send this host's token, from this file")


def _host_list(options: Options) -> "HostList":
    from fleethealth.inputs.job_hosts import given_hosts, scheduled_hosts, with_ranks_per_host
    from fleethealth.streams.diagnosis.placement import HostList

    if options.hosts is not None:
        hosts = given_hosts(options.hosts)
    elif options.job is not None and not options.send:  # an epilog must not wait for its scheduler
        hosts = scheduled_hosts(options.job, settings_from(options).scheduler)
        if not hosts.hosts:
            print_note("the pods do not tell their order, so only the job's own output can place a rank")
    elif options.ranks_per_host:
        raise BadInput("--ranks-per-host needs --hosts or --job")
    else:
        return HostList()
    return with_ranks_per_host(hosts, options.ranks_per_host) if options.ranks_per_host else hosts


def _detach() -> bool:
    """True in a process that Slurm neither waits for nor kills with the epilog."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    if os.fork():
        os._exit(0)
    return True


def _send(options: Options) -> None:
    """Slurm drains a node whose epilog fails, so trouble is only printed."""
    try:
        if os.environ.get("SLURM_SCRIPT_CONTEXT") == "epilog_slurmd" and not _detach():
            return
        from fleethealth.cli.hand_in import hand_in

        hand_in(options, _host_list(options))
    except Exception as error:
        failures.report(error)


def _diagnose(options: Options) -> None:
    if options.send:
        _send(options)
        return
    if not options.paths:
        raise BadInput("give a job's output, dumps, RAS answers or step times")
    if options.owner or options.own_output or options.trust:
        raise BadInput("--owner, --own-output and --trust need --send")
    from fleethealth.inputs.job_files import read_evidence
    from fleethealth.streams.diagnosis.combined import diagnose
    from fleethealth.streams.diagnosis.picture import headline, html_page

    hosts = _host_list(options)
    with progress.showing():
        evidence_read = read_evidence(options.paths, print_note)
        with progress.waiting("Weighing the evidence"):
            answer = diagnose(evidence_read, hosts)
    found = answer.diagnosis
    if options.html:
        try:
            options.html.write_bytes(html_page(answer).encode())
        except OSError as error:
            raise BadInput(f"cannot write {options.html}: {error.strerror}") from None
    evidence = list(map(printable, found.evidence))
    if options.json:
        names = list(map(printable, found.hosts))
        print_json(
            {"cause": found.cause, "ranks": found.ranks, "hosts": names, "evidence": evidence, "advice": found.advice}
        )
        return
    print(printable(headline(found)), *(f"  {line}" for line in evidence), sep="\n")
    if found.advice:
        print(found.advice)
    if found.ranks and not found.hosts and not hosts.hosts:
        print("To name the host, give --hosts or --job.")
