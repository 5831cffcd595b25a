"""The fleet, which of its hosts fall sick and when, and settings whose budget that will exhaust."""

import itertools
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchmarks.chaos.cluster import SESSION_SECONDS
from fleethealth.schemas import settings as s
from fleethealth.schemas.inventory import ListedHost
from fleethealth.schemas.reports import Profile
from fleethealth.schemas.rule_settings import CorrelatedRule, Rules

CLUSTERS = tuple(f"cluster-{n}" for n in range(4))
HOOKS = ("cordon", "uncordon", "drain", "reset_gpu", "reboot", "burn_in")
HOSTS_PER_RACK = 8  # each rack has a link of its own
_SHARES = (2, 1, 1, 1)  # of the hard faults, so that one cluster meets its hourly limit before the fleet does
_SICK_PER_SECOND = 0.3
_WAVE_HOSTS, _WAVE_SECONDS = 8, 90


class Sickness(NamedTuple):
    due_seconds: float
    host: str
    kind: str
    signals: int  # more than three are folded by the scanner, and more than one by triage
    failed_burn_ins: int  # one leads to a reboot, and two to quarantine


class Plan:
    """In each cluster the first rack runs buggy jobs, the second has a switch that restarts, and the rest may fail."""

    def __init__(self, host_count: int, seconds: float, seed: int) -> None:
        self.seed = seed
        self.hosts = [_host(n) for n in range(host_count)]
        self.cluster_of = {host.host: host.profile.cluster for host in self.hosts}
        members = {cluster: self.hosts[n :: len(CLUSTERS)] for n, cluster in enumerate(CLUSTERS)}
        self.job_hosts = {cluster: hosts[:4] for cluster, hosts in members.items()}
        self.link_hosts = {cluster: hosts[HOSTS_PER_RACK : 2 * HOSTS_PER_RACK] for cluster, hosts in members.items()}

        chance = random.Random(f"sickness {seed}")
        others = {cluster: hosts[2 * HOSTS_PER_RACK :] for cluster, hosts in members.items()}
        turns = {cluster: itertools.cycle(chance.sample(hosts, len(hosts))) for cluster, hosts in others.items()}
        places = chance.choices(CLUSTERS, _SHARES, k=int(seconds * _SICK_PER_SECOND))
        times = [(chance.uniform(0, seconds), cluster) for cluster in places]
        for at in range(1, int(seconds), _WAVE_SECONDS):
            times += [(at, chance.choices(CLUSTERS, _SHARES)[0])] * _WAVE_HOSTS
        failures = itertools.cycle((1, 0, 2, 0, 1, 0, 0, 1, 0, 0))
        self.sicknesses = [
            Sickness(
                at,
                next(turns[cluster]).host,
                chance.choice(("memory_ecc", "off_bus", "gpu_hardware")),
                chance.choice((1, 1, 2, 5)),
                next(failures),
            )
            for at, cluster in sorted(times)
        ]

    def budget(self) -> s.Budget:
        """The hourly limits are met late in the run, since no drain follows them."""
        counts = Counter(self.cluster_of[host] for host in {sickness.host for sickness in self.sicknesses}).values()
        per_cluster = int(0.65 * max(counts))
        per_fleet = int(0.95 * sum(min(count, per_cluster) for count in counts))
        return s.Budget(
            max_out_of_service=3, max_cordoned=4, cluster_drains_per_hour=per_cluster, fleet_drains_per_hour=per_fleet
        )

    def settings(self, bootstrap: str, site_url: str, folder: Path) -> s.Settings:
        return s.Settings(
            mode="repair",
            bootstrap=bootstrap,
            kafka=s.Kafka(session_seconds=SESSION_SECONDS, connect_seconds=30),
            monitoring=s.Monitoring(remote_write_url=f"{site_url}/metrics"),
            # So many faults would rightly pause every rack until a person resumed it.
            rules=Rules(correlated=CorrelatedRule(mode="off")),
            budget=self.budget(),
            repair=s.Repair(hold_seconds=1, action_seconds=20, burn_in_deadline_seconds=15),
            scheduler=s.Scheduler(poll_seconds=1),
            hooks={name: s.Hook(url=f"{site_url}/hook", seconds=10) for name in HOOKS},
            checkpoint_store=str(folder / "checkpoints"),
        )


def _host(n: int) -> ListedHost:
    place, cluster = divmod(n, len(CLUSTERS))
    rack = f"{cluster}-{place // HOSTS_PER_RACK}"
    return ListedHost(f"host-{n:05}", n, Profile(CLUSTERS[cluster], f"rack-{rack}", (f"leaf-{rack}",), gpu_count=8))
