"""What "Next" says of a host is what then happens, and it names only commands that the host would take."""

import asyncio
import re

import pytest
from msgspec.structs import replace

from fleethealth.consumers.api import rehearsal, views
from fleethealth.consumers.controller.core.reports import CordonSeen
from fleethealth.schemas.control import Checkpoint, Command, Incident
from fleethealth.schemas.holds import Window
from fleethealth.schemas.reports import Liveness
from fleethealth.schemas.verdicts import Blame
from support import build
from support.controller import HOOKS, Controller, verdict
from support.read_model import NOW_MS, reporting

NOW = NOW_MS // 1000
MODES = ("repair", "simulate", "cordon", "observe")
HOOKED = ("cordon", "repair")
ONE_CORDON, ONE_DRAIN = {"max_cordoned": 1}, {"max_out_of_service": 1}


def say(verb, subject="h0", **fields):
    return Command(f"{verb} {subject}", verb, subject, "ana", f"why {verb}", **fields)


def soft(offset, host="h0"):
    return verdict(offset, NOW, host, "thermal", "suspect", "suspect")


HARD, OLD = verdict(5, NOW), verdict(5, NOW - 7200)
OTHER = verdict(1, NOW, "h1")
WARNING = verdict(5, NOW, kind="trend", rule="rising_ecc", effect="when_idle")
SOON = say("maintenance", window=Window(NOW_MS, NOW_MS + 3_600_000, NOW_MS + 7_200_000, "PDUs"))
BEGUN = say("maintenance", window=Window(NOW_MS, NOW_MS, NOW_MS + 7_200_000, "PDUs"))
LEFT_ALONE, PAUSE = say("maintenance", duration_ms=3_600_000), say("pause", None)
BY_HAND = "observe, so nothing is done to it: repair it yourself"
IN_CORDON = "The mode is cordon, so `fleethealth drain"
NEVER = "so waiting never drains it"

# What has happened, the budget, and what Next holds: for repair and simulate, for cordon, and for observe.
# "done" ends the order in hand. None is for a mode that refuses one of the commands.
TABLE = {
    "well": ([], {}, "Nothing.", "Nothing.", "Nothing."),
    "suspect": ([soft(1)], {}, *["it clears if no more signals come"] * 3),
    "warned": ([WARNING], {}, "repaired when next idle", "cordoned when next idle", "repair it yourself when"),
    "blamed": ([HARD], {}, "once its jobs are gone it is repaired and tested", IN_CORDON, BY_HAND),
    "in doubt": ([verdict(5, NOW, rule="common_host", kind="app_fault")], {}, "once its jobs are gone it is tested",
                 "`fleethealth burn-in h0 --reason ...` to test it", "test it yourself"),
    "in repair": ([say("drain"), "done"], {}, "its repair is under way", "its repair is under way", None),
    "in a test": ([say("burn_in"), "done"], {}, "it is being tested", "it is being tested", None),
    "to be tested": ([say("burn_in")], {}, *["once its jobs are gone it is tested"] * 2, None),
    "tested under a cordon": ([say("cordon"), say("burn_in"), "done"], {}, *["stays cordoned, as ana"] * 2, None),
    "only emptied": ([say("drain", repair=False)], {}, *["stays cordoned, with no repair"] * 2, None),
    "to be quarantined": ([say("quarantine")], {}, *["It is quarantined once its jobs are gone"] * 2, None),
    "quarantined": ([say("quarantine"), "done"], {}, *["Once it is repaired, `fleethealth release"] * 2, None),
    "retired": ([say("retire")], {}, "Once it is repaired", "Once it is repaired", "waits for you to test it"),
    "cordoned by a person": ([say("cordon")], {}, "Ask ana", "Ask ana", "Ask ana"),
    "old evidence": ([OLD], {}, f"Its evidence is old, {NEVER}", IN_CORDON, BY_HAND),
    "old evidence and no room": ([soft(1, "h1"), say("maintenance", "h1", duration_ms=10**6), OLD], ONE_CORDON,
                                 f"still takes work. Its evidence is old, {NEVER}", NEVER, BY_HAND),
    "old evidence and a pause": ([PAUSE, OLD], {}, "even then it waits for", "resume", BY_HAND),
    "no room for a cordon": ([soft(1, "h1"), soft(2)], ONE_CORDON, *["It still takes work. It is cordoned once"] * 2,
                             "it clears"),
    "no room for a drain": ([OTHER, HARD], ONE_DRAIN, "Wait, or `fleethealth drain", IN_CORDON, BY_HAND),
    "a budget of none": ([HARD], {"max_out_of_service": 0}, f"allows none, {NEVER}", IN_CORDON, BY_HAND),
    "paused": ([PAUSE, HARD], {}, *["`fleethealth resume --reason ...`."] * 2, BY_HAND),
    "its rack is paused": ([say("pause", "rack-0", cluster="default"), HARD], {},
                           "`fleethealth resume --cluster=default rack-0 --reason", "", BY_HAND),
    "paused in every cluster": ([say("pause", "rack-0"), HARD], {}, "`fleethealth resume rack-0 --reason", "", BY_HAND),
    "left alone": ([LEFT_ALONE], {}, *["leaves it alone until 2027-01-01 01:00"] * 3),
    "blamed while left alone": ([LEFT_ALONE, HARD], {}, *["It goes on when its maintenance ends"] * 3),
    "being emptied": ([SOON], {}, *["it is being emptied, and is tested after"] * 2, None),
    "empty": ([BEGUN, "done"], {}, *["It is empty."] * 2, None),
}  # fmt: skip


def played(steps, mode, **settings):
    """A read model of the real controller after these steps, with a scheduler that confirms each cordon."""
    settings |= {"mode": mode, "hooks": HOOKS}
    controller, model = Controller(hosts=build.hosts(8), live=True, **settings), reporting(build.hosts(8), **settings)
    hosts = controller.lifecycle.fleet.hosts
    for step in steps:
        controller.at(NOW, step)
        unseen = [h for h in hosts.values() if h.state != "healthy" and not h.scheduler_cordon and mode in HOOKED]
        controller.at(NOW, *(CordonSeen(host.host, host.version, "ours") for host in unseen))
    assert not [event for event in controller.events if event.refused]
    for host in hosts.values():
        model.on_host(replace(host))
    for offset, event in enumerate(controller.events):
        model.on_event(offset, event)
    model.on_checkpoint(replace(controller.lifecycle.checkpoint(), now_ms=NOW_MS))
    return model


CASES = [
    pytest.param(steps, budget, mode, text, id=f"{name}, {mode}")
    for name, (steps, budget, acting, *others) in TABLE.items()
    for mode, text in zip(MODES, (acting, acting, *others), strict=True)
    if text
]


@pytest.mark.parametrize(("steps", "budget", "mode", "text"), CASES)
def test_next_says_what_will_happen_and_names_only_commands_that_are_taken(steps, budget, mode, text):
    model = played(steps, mode, budget=build.NO_LIMITS | budget)
    said = views.explanation(model, "host", "h0")["next"]
    assert text in said
    for verb, option in re.findall(r"`fleethealth (?!resume)([\w-]+)( --cancel)?", said):
        command = rehearsal.command_of(verb.replace("-", "_"), cancels=bool(option))
        (answer,) = asyncio.run(rehearsal.preview(model, command, ["h0"]))["answers"]
        assert (verb, answer["refused"], answer["changes"]) == (verb, None, True)


def test_a_pause_does_not_hide_a_host_that_observe_mode_leaves_at_work():
    needs = [played([PAUSE, HARD], mode).rows["h0"].need for mode in ("observe", "repair")]
    assert needs == ["observed", "pause"]


def test_a_silent_host_is_never_said_to_need_nothing():
    model = reporting(build.hosts(8))
    model.on_checkpoint(Checkpoint(now_ms=NOW_MS))
    model.on_liveness(Liveness("h0", "dead", NOW_MS, NOW_MS - 60_000, 0, 0, ()))
    assert views.explanation(model, "host", "h0")["next"] == "Check its power, its network and its agent."
    model.incidents[b"i"] = Incident(Blame("i", "outage", "group", "rack-0", "default", "outage", False, "rack"), 0, 8)
    assert "power and network of rack rack-0" in views.explanation(model, "host", "h0")["next"]


def test_the_reason_of_a_persons_command_is_given_for_as_long_as_it_holds():
    def reasons(*steps):
        return [each["reason"] for each in views.explanation(played(steps, "repair"), "host", "h0")["requests"]]

    assert reasons(HARD, say("cordon"), LEFT_ALONE) == ["why cordon", "why maintenance"]
    assert reasons(say("cordon"), say("uncordon"), say("drain", repair=False)) == ["why drain"]
    assert reasons(say("cordon"), say("uncordon")) == []
