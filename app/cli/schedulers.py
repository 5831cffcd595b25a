"""Commands for schedulers and the scripts that they run."""

import uuid
from contextlib import closing
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from msgspec.structs import replace

from fleethealth.cli.api_client import Api, api_command
from fleethealth.cli.options import Commands, Options, command, print_json, settings_from
from fleethealth.schemas.errors import BadInput, Problems, Unavailable
from fleethealth.schemas.host_ranges import expand
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.wording import printable

if TYPE_CHECKING:
    from fleethealth.schemas.inventory import ListedHost
    from fleethealth.schemas.inventory_plan import Survey

_ASSIGN_TRIES = 3


def register(commands: Commands) -> None:
    parser = api_command(commands, "assign", _assign)
    parser.add_argument("job", metavar="JOB", help="the job's name, which stays the same when the job is restarted")
    parser.add_argument(
        "hosts",
        nargs="+",
        metavar="HOST",
        help="the hosts that the job will run on: names, or ranges such as gpu-[001-064]",
    )
    parser.add_argument(
        "--key", help="any text that identifies this start of the job; a retry with the same key gets the same epoch"
    )

    command(commands, "inventory", _inventory, kafka=False)

    parser = command(commands, "mark", _mark, kafka=False)
    parser.add_argument("scheduler", choices=("kubernetes", "slurm"), help="the scheduler that has the node")
    parser.add_argument("host", metavar="HOST", help="the node's name; a full name is also tried without its domain")
    parser.add_argument("reason", metavar="REASON", help="the reason that the scheduler will show for the cordon")
    parser.add_argument(
        "--kubeconfig",
        dest="scheduler.kubeconfig",
        metavar="FILE",
        help='reach Kubernetes with this kubeconfig, or with the pod\'s own account if it is "in-cluster"',
    )
    parser.add_argument(
        "--slurm-conf", dest="scheduler.slurm_conf", metavar="FILE", help="reach Slurm with this slurm.conf"
    )


def surveys(settings: Settings) -> "list[Survey]":
    """Every scheduler's nodes, as they are now."""
    from fleethealth.consumers.controller.backends.schedulers import connect_all
    from fleethealth.schemas.inventory_plan import Survey

    found = []
    for name, scheduler in connect_all(settings).items():
        if scheduler:
            with closing(scheduler):
                found.append(Survey(name, scheduler.survey()))
    if not found:
        raise BadInput('no scheduler is set; give `scheduler.kind` as "kubernetes" or "slurm"')
    if not any(seen.is_wanted for survey in found for seen in survey.nodes.values()):
        raise Unavailable("the scheduler has no GPU node; for Kubernetes, see `scheduler.node_selector`")
    return found


def scheduler_hosts(settings: Settings) -> "tuple[list[dict[str, Any]], list[ListedHost]]":
    """As rows, and checked."""
    from fleethealth.inputs.inventories import listed_hosts, node_rows

    rows = node_rows(settings, surveys(settings))
    return rows, listed_hosts(((f"node {row['host']}", row) for row in rows), Problems("the scheduler"))


def _inventory(options: Options) -> None:
    for row in scheduler_hosts(settings_from(options))[0]:
        print_json(row)


def _assign(options: Options) -> None:
    from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_fixed

    api, hosts = Api(options), [name for text in options.hosts for name in expand(text)]
    body = {"hosts": hosts, "idempotency_key": options.key or uuid.uuid4().hex}
    retrying = Retrying(
        retry=retry_if_exception_type(Unavailable),
        stop=stop_after_attempt(_ASSIGN_TRIES),
        wait=wait_fixed(1),
        reraise=True,
    )
    answer = retrying(api.call, f"/v1/jobs/{quote(options.job, safe='', errors='replace')}/assignments", body)
    if options.json:
        print_json(answer)
    else:
        print(answer["epoch"])


def _mark(options: Options) -> None:
    from fleethealth.consumers.controller.backends.scheduler import REASON_PREFIX
    from fleethealth.consumers.controller.backends.schedulers import connect

    scheduler = connect(replace(settings_from(options).scheduler, kind=options.scheduler))
    node = scheduler and (scheduler.node(options.host) or scheduler.node(options.host.partition(".")[0]))
    if not scheduler or not node:
        raise Unavailable(f"the scheduler has no node {options.host!r}")
    if node.cordon == "none":
        scheduler.cordon(node, "marked by its host", options.reason.removeprefix(REASON_PREFIX).strip())
    print(printable(f"{node.name} takes no new work" + (f" already: {node.note}" if node.cordon != "none" else "")))
