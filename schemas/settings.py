"""The whole settings file. Its sections are defined by subject in the `*_settings` modules.

The text under each section and setting is its entry in docs/settings.md, which `python -m scripts.reference` writes.
"""

from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleethealth.schemas.agent_settings import Agent, Argv, BurnIn, BurnInTest
from fleethealth.schemas.backend_settings import Hook, HookName, Pages, Redfish, Scheduler, check_hook_names
from fleethealth.schemas.budget_settings import Budget, Limit, OwnBudget, limits_of, resolve_limit
from fleethealth.schemas.certify_settings import Certify
from fleethealth.schemas.errors import suggestion
from fleethealth.schemas.floors import Outliers
from fleethealth.schemas.load_settings import IdleTests
from fleethealth.schemas.pool_settings import Cluster, HostSettings, Mode, OwnBurnIn, OwnIdleTests, OwnRepair, Pool
from fleethealth.schemas.repair_settings import Repair, Rollouts, Scorecards, Simulation
from fleethealth.schemas.rule_settings import Readings, Rules
from fleethealth.schemas.scopes import FLEET, Scope
from fleethealth.schemas.server_settings import MAX_CLUSTER_PARTITIONS, Gateway, Http, Kafka, Monitoring, Url

__all__ = [
    "MAX_CLUSTER_PARTITIONS",
    "Agent",
    "Argv",
    "Budget",
    "BurnIn",
    "BurnInTest",
    "Cluster",
    "Gateway",
    "Hook",
    "HookName",
    "HostSettings",
    "Http",
    "Kafka",
    "Limit",
    "Mode",
    "Monitoring",
    "OwnBudget",
    "OwnBurnIn",
    "OwnIdleTests",
    "OwnRepair",
    "Pages",
    "Pool",
    "Readings",
    "Redfish",
    "Repair",
    "Rollouts",
    "Scheduler",
    "Scorecards",
    "Settings",
    "Simulation",
    "Url",
    "limits_of",
    "ms",
    "resolve_limit",
]


def ms(seconds: float) -> int:
    return round(seconds * 1000)


class Settings(Struct, frozen=True, dict=True):
    """These settings stand at the top of the file, before any section."""

    version: Literal[1] = 1
    """This is the version of the file's format."""
    mode: Mode = "observe"
    """This is how far the controller goes with a faulty host. `observe` only records what it would do, `cordon` also
    keeps new work off the host, `repair` also drains and repairs it, and `simulate` plays the repairs without touching
    any host. See lifecycle.md."""
    bootstrap: Annotated[str, Meta(min_length=1)] = "127.0.0.1:19092"
    """The roles reach Kafka at this `host:port`. If you set it at all, even to the default, `fleethealth up` starts no
    Kafka of its own."""
    prefix: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{0,200}\Z")] = "fleethealth."
    """The names of all topics and consumer groups begin with this text. It may have up to 200 letters, digits, dots,
    dashes and underscores."""
    url: Annotated[str, Meta(pattern=r"\Ahttps?://\S+\Z")] = "http://127.0.0.1:8470"
    """An agent finds the gateway at this `http://` or `https://` address, and the operator's commands find the API
    there."""
    token_file: str = ""
    """Agents and commands send the token in this file to the gateway or the API."""
    ca_file: str = ""
    """Agents and commands check the TLS certificate of `url` against the authorities in this file. If it is empty, they
    use the system's authorities."""
    kafka: Kafka = Kafka()
    http: Http = Http()
    monitoring: Monitoring = Monitoring()
    agent: Agent = Agent()
    gateway: Gateway = Gateway()
    readings: Readings = Readings()
    rules: Rules = Rules()
    budget: Budget = Budget()
    repair: Repair = Repair()
    simulation: Simulation = Simulation()
    scorecards: Scorecards = Scorecards()
    rollouts: Rollouts = Rollouts()
    outliers: Outliers = Outliers()
    certify: Certify = Certify()
    scheduler: Scheduler = Scheduler()
    redfish: Redfish = Redfish()
    hooks: dict[str, Hook] = {}
    """Each hook is your own way to do one step, and is named for that step: `cordon`, `uncordon`, `drain`, `reset_gpu`,
    `reboot`, `reimage`, `burn_in`, `update`, `page`, `ticket` or `chat`. An example is `{ reboot = { command =
    ["/usr/local/bin/reboot-vm", "{host}"] } }`. See repairs.md."""
    pages: Pages = Pages()
    burn_in: BurnIn = BurnIn()
    idle_tests: IdleTests = IdleTests()
    checkpoint_store: str = ""
    """This folder or `s3://bucket/prefix` holds jobs' checkpoints. If it is set, the controller shuts out a job's older
    copies there whenever it gives the job a new epoch. See checkpoints.md."""
    clusters: dict[str, Cluster] = {}
    """Each entry gives one cluster settings of its own, as in `{ east = { mode = "cordon", scheduler = { kind = "slurm"
    } } }`. See pools.md."""
    pools: dict[str, Pool] = {}
    """Each entry gives one pool of hosts settings of its own, as in `{ inference = { mode = "cordon", budget = {
    max_out_of_service = 1 } } }`. See pools.md."""

    def __post_init__(self) -> None:
        check_hook_names(self.hooks)
        self._check_idle_tests()
        for name, own in self.pools.items():
            if not name.strip():
                raise ValueError("pools: a pool needs a name")
            if self.pool(name) is not own:
                raise ValueError(f"pools.{name}: another section has that name, in another letter case")
        for name in set(self.scorecards.never_demoted) - self.rules.by_name().keys() - {"certify"}:
            raise ValueError(
                f"scorecards.never_demoted: unknown rule {name!r}; {suggestion(name, self.rules.by_name())}"
            )

    def _check_idle_tests(self) -> None:
        try:
            resolve_limit(self.idle_tests.max_running, 0)
        except ValueError as error:
            raise ValueError(f"idle_tests.max_running: {error}") from None
        places = [self.of(cluster, pool) for cluster in ("", *self.clusters) for pool in (None, *self.pools)]
        for wanted in (each.idle_tests for each in places if each.idle_tests.enabled):
            if not self.scheduler_names():
                raise ValueError("idle_tests: only a scheduler can preempt a test, so set `scheduler.kind`")
            if wanted.limit_seconds <= wanted.load_seconds:
                raise ValueError("idle_tests.limit_seconds: it must be more than `load_seconds`")

    def tests_idle_hosts(self, cluster: str) -> bool:
        """Whether any of its hosts may get idle tests."""
        places = (self.of(cluster, pool) for pool in (None, *self.pools))
        is_on = any(each.idle_tests.enabled and each.mode in ("cordon", "repair") for each in places)
        return is_on and self.scheduler_of(cluster).kind != "none"

    def scheduler_of(self, cluster: str) -> Scheduler:
        own = self.clusters.get(cluster)
        return own.scheduler if own and own.scheduler else self.scheduler

    def scheduler_name(self, cluster: str) -> str:
        """The cluster's name if it has a scheduler of its own, and otherwise "" for the fleet's."""
        own = self.clusters.get(cluster)
        return cluster if own and own.scheduler else ""

    def sleeps_only_when_empty(self, cluster: str) -> bool:
        """Slurm powers down idle nodes. A node that an autoscaler is removing may run its pods for hours yet."""
        return self.scheduler_of(cluster).kind == "slurm"

    def scheduler_names(self) -> list[str]:
        """Of those that are set."""
        names = dict.fromkeys(map(self.scheduler_name, ("", *self.clusters)))
        return [name for name in names if self.scheduler_of(name).kind != "none"]

    def pool(self, name: str | None) -> Pool | None:
        """Letter case does not count, since a section that matched nothing would protect nothing."""
        return self._pools_by_folded_name.get((name or "").casefold())

    def mode_of(self, cluster: str, pool: str | None = None) -> Mode:
        return self.of(cluster, pool).mode

    def of(self, cluster: str, pool: str | None = None) -> HostSettings:
        """Key by key, the pool's setting wins, then the cluster's, then the fleet's."""
        cluster = cluster if cluster in self.clusters else ""  # unlisted hosts can make up any number of them
        if (known := self._by_place.get((cluster, pool))) is None:
            page_seconds = self.budget.blocked_page_seconds
            known = HostSettings(self.mode, FLEET, self.repair, self.burn_in, self.hooks, page_seconds, self.idle_tests)
            known = known.under(Scope("cluster", cluster), self.clusters.get(cluster))
            known = known.under(Scope("pool", pool or ""), self.pool(pool))
            self._by_place[cluster, pool] = known
        return known

    @cached_property
    def _by_place(self) -> dict[tuple[str, str | None], HostSettings]:
        return {}

    @cached_property
    def _pools_by_folded_name(self) -> dict[str, Pool]:
        return {name.casefold(): own for name, own in self.pools.items()}
