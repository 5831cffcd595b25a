"""The settings that turn readings into faults, and those of the rules, which also travel on `faults` as JSON."""

import math
import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleethealth.schemas.errors import suggestion
from fleethealth.schemas.heartbeat_values import COUNTERS, GAUGES
from fleethealth.schemas.quantities import AtLeastOne, Period, Seconds, Share

# Their evidence says little of the hardware, so a host that passes a burn-in needs no repair.
ONLY_TESTED = frozenset({"common_host", "repeat_stalls", "printed_error"})
# Release 0.1.0 let a threshold have these names.
_ADDED_LATER = frozenset({"slow_clock", "common_host", "stall", "repeat_stalls", "printed_error"})


class Readings(Struct, frozen=True):
    """These settings say how the scanner turns the readings in heartbeats into faults."""

    overheat_celsius: Annotated[float, Meta(gt=0, le=200)] = 90
    """A GPU at or above this temperature counts as overheating, if its host does not report the state of its
    cooling."""
    repeat_seconds: Period = 30
    """While a reading stays bad, the scanner reports its fault again this often."""


class Rule(Struct, frozen=True):
    mode: Literal["on", "shadow", "off"] = "on"
    """With `on`, the rule's verdicts are acted on. With `shadow` they are only recorded, and with `off` the rule does
    not run."""


class JobRule(Rule, frozen=True):
    """This rule blames a job that fails on several hosts, so that those hosts are left alone."""

    hosts: AtLeastOne = 3
    """A job is blamed when it has faults on this many hosts."""
    window_seconds: Period = 3600
    """The faults must happen within this time."""
    quiet_seconds: Period = 3600
    """A blamed job explains its further faults until it has had none for this long."""
    explained_before_seconds: Seconds = 60
    """A hard fault or the death of one of a job's hosts explains the job's faults from this long before it."""
    explained_after_seconds: Seconds = 900
    """A hard fault or the death of one of a job's hosts explains the job's faults until this long after it."""


class MachineRule(Rule, frozen=True):
    """This rule has a host repaired when several different jobs fail on it."""

    jobs: AtLeastOne = 3
    """A host is blamed when this many jobs have faults on it, unless they all have the same known owner."""
    window_seconds: Period = 3600
    """The faults must happen within this time."""
    decide_seconds: Seconds = 5
    """The rule waits this long for another explanation before it blames the host."""
    retries: AtLeastOne = 10
    """Jobs that look like retries of one broken program are blamed on the host only when there are this many."""


class LinkRule(Rule, frozen=True):
    """This rule blames a network link when several of its hosts flap together, so that those hosts are left alone."""

    hosts: AtLeastOne = 3
    """A link is blamed when this many of its hosts flap. On a link of two hosts, both must flap."""
    window_seconds: Period = 5
    """The flaps must happen within this time."""
    quiet_seconds: Period = 60
    """A blamed link explains further flaps and network faults until it has had none for this long."""


class FlappingRule(Rule, frozen=True):
    """This rule has a host repaired when its own port keeps flapping."""

    flaps: AtLeastOne = 3
    """A host is blamed after this many flaps that no blamed link explains."""
    window_seconds: Period = 600
    """The flaps must happen within this time."""
    decide_seconds: Seconds = 5
    """The rule waits this long for another explanation before it blames the host."""


class SuspectRule(Rule, frozen=True):
    """This rule keeps new work off a host after one soft signal."""

    quiet_seconds: Period = 600
    """The host takes work again after this long with no further soft signal."""


class ConfirmedRule(Rule, frozen=True):
    """This rule has a host repaired when a second soft signal confirms the first."""

    repeat_seconds: Period = 60
    """A second signal of the same kind counts only if it comes at least this long after the first. A signal of another
    kind counts at once."""
    window_seconds: Period = 600
    """The two signals must come within this time."""


class OutageRule(Rule, frozen=True):
    """This rule pages, and repairs no host, when many hosts go silent together."""

    window_seconds: Period = 60
    """The hosts must go silent within this time."""
    hosts: AtLeastOne = 3
    """An outage of a rack, a link or a cluster needs at least this many silent hosts."""
    share: Share = 0.5
    """The silent hosts must also be at least this share of that rack, link or cluster."""
    scattered_hosts: AtLeastOne = 5
    """Silent hosts anywhere in a cluster are an outage too, if there are at least this many."""
    scattered_share: Share = 0.02
    """Those scattered hosts must also be at least this share of the cluster."""
    grace_seconds: Seconds = 300
    """After an outage ends, a host that is still silent gets this long to return before it is repaired."""


class SilenceRule(Rule, frozen=True):
    """This rule blames a host that has stopped reporting, unless an outage explains it. Each of the first three times
    must be longer than the one before."""

    silent_seconds: Period = 30
    """A host counts as silent after this long with no heartbeat."""
    dead_seconds: Period = 50
    """A host counts as dead, and becomes a suspect, after this long with no heartbeat."""
    second_dead_seconds: Period = 300
    """A dead host is repaired after this long with no heartbeat."""
    goodbye_seconds: Period = 1200
    """A host whose agent has said that it is stopping, as for a reboot, gets this long to report again."""

    def __post_init__(self) -> None:
        if not self.silent_seconds < self.dead_seconds < self.second_dead_seconds:
            raise ValueError("silent_seconds, dead_seconds and second_dead_seconds must each exceed the one before")


class CorrelatedRule(Rule, frozen=True):
    """This rule pages, and stops drains, when many hosts that share a rack, a driver or a firmware version have the
    same kind of fault."""

    window_seconds: Period = 600
    """The hosts must be blamed within this time."""
    hosts: AtLeastOne = 5
    """At least this many of the group's hosts must be blamed."""
    share: Share = 0.2
    """The blamed hosts must also be at least this share of the group."""
    always_hosts: AtLeastOne = 20
    """This many blamed hosts are enough, whatever their share of the group."""
    ongoing_seconds: Seconds = 90
    """Blame that is renewed within this time counts as one lasting fault, and not as a new one."""


class StallRule(Rule, frozen=True):
    """This rule names the ranks that a stalled job is waiting for. See stalls.md."""

    gather_seconds: Period = 15
    """The rule gathers the agents' reports on a job for this long before it decides."""


class WarningRule(Rule, frozen=True):
    mode: Literal["on", "shadow", "off"] = "shadow"
    """With `on`, the rule's warnings are acted on. With `shadow` they are only recorded, and with `off` the rule does
    not run."""


class RisingErrorsRule(WarningRule, frozen=True):
    """This rule warns of a host whose error counters keep rising."""

    ecc_corrected: AtLeastOne = 10
    """A sample counts if the number of correctable ECC errors has risen by this much since the sample before."""
    remapped_rows: AtLeastOne = 1
    """A sample counts if the number of remapped memory rows has risen by this much since the sample before."""
    nvlink_errors: AtLeastOne = 100
    """A sample counts if the number of NVLink errors has risen by this much since the sample before."""
    samples: AtLeastOne = 3
    """The rule warns when this many samples count, so that one burst gives no warning."""
    window_seconds: Period = 86_400
    """The samples must fall within this time."""


class HotGpuRule(WarningRule, frozen=True):
    """This rule warns of a GPU that has become hotter than the other busy GPUs of its host."""

    celsius: Annotated[float, Meta(gt=0, le=100)] = 8
    """The GPU must lead its neighbours by this many degrees more than it usually does."""
    baseline_samples: AtLeastOne = 6
    """The GPU's usual lead is learnt from this many of its first samples."""
    samples: AtLeastOne = 3
    """This many samples must show the greater lead."""
    window_seconds: Period = 86_400
    """The samples must fall within this time."""


class RepeatJobsRule(WarningRule, frozen=True):
    """This rule warns of a host on which jobs keep failing over several days."""

    jobs: AtLeastOne = 3
    """The rule warns when this many jobs have failed on the host with no other explanation, whoever owns them."""
    window_seconds: Period = 7 * 86_400
    """The jobs must fail within this time."""
    decide_seconds: Seconds = 5
    """The rule waits this long for another explanation before it warns."""


class RepeatStallsRule(WarningRule, frozen=True):
    """This rule warns of a host that is behind the stalls of several jobs. See stalls.md."""

    jobs: AtLeastOne = 3
    """The host must be behind the stalls of this many jobs."""
    owners: AtLeastOne = 2
    """Those jobs must have at least this many different owners."""
    window_seconds: Period = 7 * 86_400
    """The stalls must happen within this time."""
    lasted_seconds: Seconds = 480
    """A stall counts only if it lasted this long. The default is NCCL's usual timeout of 10 minutes, less the time that
    it takes to notice a stall."""


class SlowClockRule(WarningRule, frozen=True):
    """This rule warns of a busy GPU that runs slower than the others of its host, although it has power to spare."""

    share: Share = 0.7
    """The GPU's SM clock must be under this share of its peers' clock."""
    samples: AtLeastOne = 3
    """This many samples must show the slow clock."""
    window_seconds: Period = 86_400
    """The samples must fall within this time."""


class CommonHostRule(WarningRule, frozen=True):
    """This rule warns of the one host that several failed jobs have in common."""

    owners: AtLeastOne = 3
    """The failed jobs must have at least this many different known owners."""
    chance: Share = 0.02
    """The rule warns only if the number of healthy hosts that would be expected to stand out as far by chance is at
    most this."""
    window_seconds: Period = 86_400
    """The jobs must fail within this time."""
    decide_seconds: Seconds = 660
    """The rule looks at a failed job after this long, when all its ranks have timed out. The default is NCCL's usual
    timeout and one minute more."""


class Threshold(WarningRule, frozen=True):
    """A threshold is your own rule on one of a GPU's values. Give `value`, and either `above` or `below`. See
    early-warning.md."""

    value: str = ""
    """The threshold watches the value with this name, such as `memory_temperature_c`. See reporting.md for the
    names."""
    above: float | None = None
    """The threshold fires when the value is above this number."""
    below: float | None = None
    """The threshold fires when the value is below this number."""
    for_seconds: Seconds = 300
    """Every sample for this long must be beyond the limit."""
    effect: Literal["when_idle", "suspect", "repair"] = "when_idle"
    """With `when_idle`, the host is repaired when it next has no job. With `suspect` it takes no new work, and with
    `repair` it is repaired at once."""

    def __post_init__(self) -> None:
        if self.value not in GAUGES + COUNTERS:
            raise ValueError(f"value: {self.value!r} is not a GPU's value; {suggestion(self.value, GAUGES + COUNTERS)}")
        limits = [limit for limit in (self.above, self.below) if limit is not None]
        if len(limits) != 1 or not math.isfinite(limits[0]):
            raise ValueError("give a number for either `above` or `below`")


class Rules(Struct, frozen=True):
    """The rules decide whether a fault belongs to a job, a host, a link or a group of hosts. See rules.md and
    early-warning.md."""

    fold_seconds: Seconds = 5
    """Similar signals within this time of a verdict on a host are folded into that verdict."""
    late_seconds: Period = 900
    """Triage remembers evidence for this much longer than a rule's window, so that signals which arrive late still
    count."""
    hardware: Rule = Rule()
    """This rule has a host repaired after one hard signal."""
    job: JobRule = JobRule()
    machine: MachineRule = MachineRule()
    link: LinkRule = LinkRule()
    flapping: FlappingRule = FlappingRule()
    suspect: SuspectRule = SuspectRule()
    confirmed: ConfirmedRule = ConfirmedRule()
    outage: OutageRule = OutageRule()
    silence: SilenceRule = SilenceRule()
    correlated: CorrelatedRule = CorrelatedRule()
    stall: StallRule = StallRule()
    trend_sample_seconds: Period = 3600
    """The scanner samples each host this often for `rising_errors`, `hot_gpu` and `slow_clock`."""
    rising_errors: RisingErrorsRule = RisingErrorsRule()
    hot_gpu: HotGpuRule = HotGpuRule()
    repeat_jobs: RepeatJobsRule = RepeatJobsRule()
    printed_error: Rule = Rule()
    """This rule plans a test for a host when a job's output shows a hardware error on it. See stalls.md."""
    repeat_stalls: RepeatStallsRule = RepeatStallsRule()
    slow_clock: SlowClockRule = SlowClockRule()
    common_host: CommonHostRule = CommonHostRule()
    threshold_sample_seconds: Period = 60
    """If you have set any threshold, the scanner samples each host this often for it."""
    thresholds: dict[str, Threshold] = {}
    """These are your own rules on GPUs' values. Each name may have up to 60 letters, digits, dashes and underscores."""

    def __post_init__(self) -> None:
        for name in self.thresholds:
            is_taken = name in ("rollout", "new_hardware") or (hasattr(self, name) and name not in _ADDED_LATER)
            if is_taken or not re.fullmatch(r"[\w-]{1,60}", name):
                raise ValueError(f"thresholds: {name!r} is taken, or is not up to 60 letters, digits, _ and -")

    def runs(self, name: str) -> bool:
        """Whether the built-in rule of this name does. It gives way to a threshold that had the name first."""
        return name not in self.thresholds and getattr(self, name).mode != "off"

    def by_name(self) -> dict[str, Rule]:
        fields = {name: getattr(self, name) for name in self.__struct_fields__}
        return {name: rule for name, rule in fields.items() if isinstance(rule, Rule)} | self.thresholds
