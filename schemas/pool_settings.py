"""The settings that a pool or a cluster may have of its own, and what then holds for one host."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from fleethealth.schemas.agent_settings import BurnIn
from fleethealth.schemas.backend_settings import Hook, Scheduler, check_hook_names
from fleethealth.schemas.budget_settings import OwnBudget
from fleethealth.schemas.load_settings import HostIdleTests, IdleTests
from fleethealth.schemas.repair_settings import Repair
from fleethealth.schemas.scopes import Scope, overridden, overrides_of

Mode = Literal["observe", "cordon", "repair", "simulate"]

if TYPE_CHECKING:
    OwnRepair = Struct
    OwnBurnIn = Struct
    OwnIdleTests = Struct
else:
    OwnRepair, OwnBurnIn = overrides_of(Repair), overrides_of(BurnIn)
    OwnIdleTests = overrides_of(HostIdleTests)


class Pool(Struct, frozen=True):
    """A pool's settings override those of the cluster and the fleet, key by key."""

    mode: Mode | None = None
    """This replaces the fleet's `mode` for these hosts."""
    budget: OwnBudget = OwnBudget()
    repair: OwnRepair = OwnRepair()
    """This takes any key of `[repair]`."""
    burn_in: OwnBurnIn = OwnBurnIn()
    """This takes any key of `[burn_in]`."""
    idle_tests: OwnIdleTests = OwnIdleTests()
    """This takes any key of `[idle_tests]` except `max_running` and `failures_to_stop`."""
    hooks: dict[str, Hook] = {}
    """Each hook here replaces the fleet's hook of the same name for these hosts."""

    def __post_init__(self) -> None:
        check_hook_names(self.hooks)


class Cluster(Pool, frozen=True):
    """A cluster's settings override those of the fleet, key by key."""

    scheduler: Scheduler | None = None
    """This takes the keys of `[scheduler]`, and replaces that whole section for this cluster."""


class HostSettings(NamedTuple):
    """What holds for the hosts of one cluster and pool. Budgets are not here, as they do not override each other."""

    mode: Mode
    mode_set_by: Scope
    repair: Repair
    burn_in: BurnIn
    hooks: dict[str, Hook]
    blocked_page_seconds: float
    idle_tests: IdleTests

    def under(self, scope: Scope, own: Pool | None) -> "HostSettings":
        if own is None:
            return self
        page_seconds = own.budget.blocked_page_seconds
        return HostSettings(
            own.mode or self.mode,
            scope if own.mode else self.mode_set_by,
            overridden(self.repair, own.repair),
            overridden(self.burn_in, own.burn_in),
            self.hooks | own.hooks,
            self.blocked_page_seconds if page_seconds is None else page_seconds,
            overridden(self.idle_tests, own.idle_tests),
        )
