"""The settings of what the controller acts through: schedulers, BMCs, hooks and pagers."""

import re
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from fleethealth.schemas.agent_settings import Argv
from fleethealth.schemas.errors import suggestion
from fleethealth.schemas.kinds import HARD, SOFT, Kind
from fleethealth.schemas.load_settings import LoadJobs
from fleethealth.schemas.quantities import Period
from fleethealth.schemas.server_settings import Url

HookName = Literal[
    "cordon", "uncordon", "drain", "reset_gpu", "reboot", "reimage", "burn_in", "update", "page", "ticket", "chat"
]


class Scheduler(Struct, frozen=True):
    """These settings connect the controller to Kubernetes or Slurm. See kubernetes.md and slurm.md."""

    kind: Literal["none", "kubernetes", "slurm"] = "none"
    """The controller cordons and drains hosts through this scheduler."""
    poll_seconds: Period = 5
    """The controller looks at the scheduler's nodes this often."""
    request_seconds: Period = 20
    """A call to the scheduler fails if it takes longer than this."""
    force_hard_drains: bool = False
    """If this is true, a Kubernetes drain that is past its deadline deletes pods in spite of their disruption
    budgets."""
    kubeconfig: str = ""
    """This is the path of a kubeconfig file, or `"in-cluster"` for the pod's own service account. No kubeconfig is ever
    looked for in the usual places."""
    context: str = ""
    """The controller uses this context of the kubeconfig. If it is empty, the current context is used."""
    node_selector: str = ""
    """This Kubernetes label selector chooses the nodes that make up the inventory. If it is empty, the nodes with GPUs
    do."""
    labels: dict[str, str] = {}
    """Each entry names the Kubernetes label from which a field of the inventory is read, as in `{ rack =
    "example.org/rack" }`."""
    slurm_conf: str = ""
    """Slurm's commands are run with this `slurm.conf`. If it is empty, they find their own."""
    checkpoint_signal: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9]{0,12}\Z")] = "USR1"
    """Before a drain removes a Slurm job that has asked for a warning, the job gets the signal with this name. With
    `""`, no signal is sent."""
    checkpoint_signal_to: Literal["steps", "batch", "full"] = "steps"
    """The signal goes to the job's `steps`, to its `batch` script, or to both (`full`)."""
    list_nodes: bool = True
    """If this is true, the scheduler's GPU nodes join the inventory by themselves."""
    test_after_reservations: bool = True
    """If this is true, a burn-in follows each Slurm maintenance reservation. It applies only in `repair` mode."""
    adopt: dict[str, Kind] = {}
    """Each entry is a regular expression for drain reasons or node conditions that count as faults, with the kind of
    fault that they count as. An example is `{ "^NHC:" = "degraded" }`. See schedulers.md."""
    loads: LoadJobs = LoadJobs()

    def __post_init__(self) -> None:
        for pattern, kind in self.adopt.items():
            try:
                if re.search(pattern, ""):
                    raise ValueError(f"adopt: {pattern!r} would match every reason")
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"adopt: {pattern!r} is not a regular expression: {error}") from None
            if kind not in HARD | SOFT:
                raise ValueError(f"adopt: {pattern!r} must have one of the kinds {', '.join(sorted(HARD | SOFT))}")


class Redfish(Struct, frozen=True):
    """These settings let the controller reboot and reimage hosts through their BMCs. See repairs.md and
    bmc-and-hooks.md."""

    credentials_file: str = ""
    """This file holds the user names and passwords of the BMCs."""
    ca_file: str = ""
    """This file holds the authorities that signed the BMCs' certificates. If it is empty, the system's authorities are
    used."""
    verify_tls: bool = True
    """If this is false, the controller does not check the BMCs' certificates."""
    reimage: bool = False
    """If this is true, the controller may reimage a host by having its BMC boot it once from the network."""
    request_seconds: Period = 30
    """A request to a BMC fails if it takes longer than this."""


class Hook(Struct, frozen=True):
    """A hook is a command or a webhook. Give either `command` or `url`. See bmc-and-hooks.md."""

    command: Argv = ()
    """The controller runs this program with these arguments, in which `{host}` stands for the host's name."""
    url: Url = ""
    """The controller posts to this `http://` or `https://` address, such as
    `https://tickets.example.org/fleethealth`."""
    token_file: str = ""
    """The controller sends the token in this file to `url`."""
    ca_file: str = ""
    """This file holds the authorities that signed the certificate of `url`. If it is empty, the system's authorities
    are used."""
    seconds: Period = 600
    """The hook fails if it takes longer than this."""

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")


def check_hook_names(hooks: dict[str, Hook]) -> None:
    for name in hooks.keys() - get_args(HookName):
        raise ValueError(f"unknown hook {name!r}; {suggestion(name, get_args(HookName))}")


class Pages(Struct, frozen=True):
    """These settings send pages to Prometheus Alertmanager. See pages.md."""

    alertmanagers: tuple[Url, ...] = ()
    """The controller sends alerts to each of these `http://` or `https://` addresses."""
    token_file: str = ""
    """The controller sends the token in this file to the Alertmanagers."""
    ca_file: str = ""
    """This file holds the authorities that signed the Alertmanagers' certificates. If it is empty, the system's
    authorities are used."""
    labels: dict[str, str] = {}
    """These labels are added to every alert."""
    repeat_seconds: Period = 60
    """The controller sends each open alert again this often."""
