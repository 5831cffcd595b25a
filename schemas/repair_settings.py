"""The settings by which the controller repairs hosts, scores rules and rolls out updates."""

from typing import Annotated

from msgspec import Meta, Struct

from fleethealth.schemas.quantities import AtLeastOne, Period, Seconds, Share


class Repair(Struct, frozen=True):
    """These settings give the times and counts by which the controller drains, repairs and tests a host. See
    lifecycle.md."""

    hold_seconds: Seconds = 60
    """After its burn-in passes, a host must stay free of faults for this long before it returns to service."""
    stale_seconds: Period = 300
    """Evidence or a command that is older than this when it arrives starts no drain."""
    observe_quiet_seconds: Period = 86_400
    """In `observe` mode, a blamed host counts as healthy again after this long with no new verdict."""
    history_seconds: Seconds = 7 * 86_400
    """The controller remembers a host's repairs and memory errors for this long. A host that needs another repair
    within this time starts with the next stronger action."""
    memory_errors: AtLeastOne = 3
    """A host is quarantined when it has had this many uncorrectable memory errors within `history_seconds`."""
    memory_error_gap_seconds: Period = 60
    """Memory errors within this time of each other count as one."""
    checkpoint_seconds: Seconds = 300
    """A job that is asked to save a checkpoint gets this long before it is removed."""
    drain_wait_seconds: Period = 12 * 3600
    """A drain that is not urgent waits this long for jobs to finish by themselves."""
    evict_seconds: Period = 600
    """The controller pages if removing a host's jobs takes longer than this."""
    action_seconds: Period = 3600
    """A repair action, such as a reboot, fails if it has no result after this long."""
    diagnostics_seconds: Period = 600
    """The controller waits this long for a host to collect diagnostics before its repair."""
    burn_in_deadline_seconds: Period = 7200
    """The controller waits this long for a burn-in's result. Keep it above the time of all the tests together."""
    maintenance_lead_seconds: Seconds = 7200
    """The controller starts to move work off a host this long before its planned maintenance."""
    test_new_hosts: bool = False
    """If this is true, a host that joins the fleet takes work only after it has passed a burn-in. It applies only in
    `repair` mode. See measurements.md."""


class Simulation(Struct, frozen=True):
    """These settings say how repairs turn out in `simulate` mode and in a replay."""

    drain_seconds: Seconds = 120
    """A simulated drain takes this long."""
    repair_seconds: Seconds = 300
    """A simulated repair action takes this long."""
    burn_in_seconds: Seconds = 600
    """A simulated burn-in takes this long."""
    failed_burn_ins: dict[str, Annotated[int, Meta(ge=0)]] = {}
    """Each entry makes a host fail some burn-ins. With `{ gpu-007 = 2 }`, the first two burn-ins of that host fail."""


class Scorecards(Struct, frozen=True):
    """These settings say when a rule that is often wrong is demoted to shadow, where its verdicts are recorded and not
    acted on. See scorecards.md."""

    precision_floor: Share = 0.5
    """A rule is demoted when less than this share of its judged cases were right. With 0, no rule is demoted."""
    judged_cases: AtLeastOne = 20
    """A rule is demoted only after this many of its cases have been judged right or wrong."""
    window_seconds: Period = 30 * 86_400
    """A case counts toward its rule's score for this long."""
    never_demoted: tuple[str, ...] = ("hardware",)
    """The rules with these names are never demoted."""
    burn_in_first: bool = False
    """If this is true, a drained host is tested before its first repair action, to learn whether the rule was right. A
    host that is dead or has a hard fault is not tested first."""


class Rollouts(Struct, frozen=True):
    """These settings say how fast a rollout updates drivers or firmware. See rollouts.md."""

    canaries: AtLeastOne = 2
    """The first wave of a rollout has this many hosts."""
    growth: Annotated[float, Meta(ge=1, le=1000)] = 4
    """Each wave is this many times the size of the wave before it."""
    soak_seconds: Seconds = 600
    """A wave starts this long after the last host of the wave before it has returned to service."""
    budget_share: Annotated[float, Meta(gt=0, le=1)] = 0.5
    """A rollout takes a host only while less than this share of each limit of the budget is in use."""
    tolerated_failures: Share = 0.02
    """After the canaries, a rollout pauses for failures only if more than this share of the updated hosts have
    failed."""
