"""Floors, the store of measurements, and what the controller and the API make of them."""

import asyncio
import random
import statistics

import pytest

from benchmarks.measurements import standings
from fleethealth.consumers.api import measurements as api
from fleethealth.consumers.api import views
from fleethealth.consumers.controller.core import measured
from fleethealth.consumers.controller.core.reports import Outcome
from fleethealth.schemas.floors import Outliers, floor_of, is_beyond_chance
from fleethealth.schemas.inventory import ListedHost, ReportedHost
from fleethealth.schemas.measurements import BurnInReport, Measurement
from fleethealth.schemas.reports import Profile
from support import build, read_model
from support.followed import Followed
from support.restored import restore_in_memory

SPEED = "load/matmul_bf16_tflops"
HOSTS = build.hosts(30, gpu_type=lambda n: "H100" if n < 20 else "A100" if n < 29 else None, gpu_count=2, driver=None)


def figures(*by_gpu, name=SPEED):
    return tuple(Measurement(name, f"GPU {gpu}", value) for gpu, value in enumerate(by_gpu))


class Site(Followed):
    """h0 to h19 are of one kind, and the first `tested` of them have given 700 on both GPUs."""

    def __init__(self, tested=10, **changes):
        super().__init__(30, HOSTS, budget=build.NO_LIMITS, **changes)
        self.turn(*(ReportedHost(host.host, Profile(driver="580")) for host in HOSTS))
        for number in range(tested):
            self.idle(f"h{number}", 700, 700)

    def idle(self, host, *values, outcome="passed", more=()):
        why = measured.record(self.lifecycle.fleet, host, BurnInReport(outcome, "", figures(*values) + more), "idle")
        self.turn()
        return why

    def burn_in(self, host, *values, more=()):
        self.give("burn_in", host)
        self.finish(host, "drain")
        self.turn(Outcome(host, self.host(host).order.id, "done", measurements=figures(*values) + more))
        return self.host(host).state

    def upgrade(self, *hosts):
        self.turn(*(ReportedHost(host, Profile(driver="590")) for host in hosts))

    def tested_ms(self, host):
        return measured.last_tested_ms(self.lifecycle.fleet, host)

    def model(self):
        model = read_model.reporting(HOSTS)
        for record in self.store.load().measured:
            model.measured.put(record.host, record)
        return model


def test_a_floor_is_what_the_plain_formula_gives_without_the_hosts_own_figure():
    chance, with_a_floor = random.Random(1), 0
    for _ in range(500):
        spread = chance.choice((0, 1, 3, 6))
        column = sorted(round(chance.gauss(100, spread)) for _ in range(chance.randint(6, 40)))
        peers = list(column)
        own = peers.pop(chance.randrange(len(peers)))
        median = statistics.median(peers)
        margin = 4 * (1 + 5 / len(peers)) * 1.4826 * statistics.median(abs(each - median) for each in peers)
        floor = floor_of(column, Outliers(), own)
        assert (floor.peers, floor.median) == (len(peers), median)
        if median >= margin:
            with_a_floor += 1
            assert floor.value == pytest.approx(min(0.85 * median, median - margin))
    assert with_a_floor > 450


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([85] + [100] * 9, True),
        ([85.1] + [100] * 9, False),
        ([0] + [100] * 9, True),
        ([3, 70, 80, 90, 100, 110, 120, 130], True),
        ([30, 70, 80, 90, 100, 110, 120, 130], False),
        ([50] * 40 + [100] * 60, True),
        ([100] * 70 + [200] * 30, False),
        (list(range(80, 121)), False),
        ([50] + [100] * 4, "it has 4 peers, and a floor needs 5"),
        ([0] * 6 + [1], "its median is not above zero"),
        ([50] * 10 + [100] * 10, "about half of the hosts are far under the rest, as if of another kind"),
        (list(range(1, 100)), "its figures are too widely spread"),
    ],
)
def test_whether_the_lowest_figure_is_an_outlier(column, expected):
    floor = floor_of(column, Outliers(), column[0])
    assert (floor.why_none or floor.is_missed_by(column[0])) == expected


def test_an_outlier_fails_its_burn_in_after_a_takeover_and_the_ticket_has_its_peers_figure():
    site = Site()
    site.turn(ReportedHost("h15", Profile(driver="580"), serials="0000:2a:00 S-two\n0000:1b:00 S-one"))
    site.restart()
    assert (site.burn_in("h14", 690, 600), site.burn_in("h15", 700, 350)) == ("healthy", "remediating")
    site.finish("h15", "reset_gpu")
    site.turn(Outcome("h15", site.host("h15").order.id, "done", measurements=figures(700, 350)))
    assert site.outcome.of("ticket")[0]["reason"].startswith(
        f"the burn-in failed: {SPEED} of GPU 1 (serial S-two) is 350, "
        "50% under the median of 700 among 11 similar hosts"
    )
    model = site.model()
    read_model.put(model, "h15", state="quarantined", tried=site.host("h15").tried)
    assert "is 350, 50% under" in str(views.host_view(model, model.rows["h15"]))


def test_only_other_recent_passes_of_the_same_kind_are_peers():
    site = Site(tested=4)
    site.idle("h4", 700, 700, outcome="failed")
    site.idle("h20", 700, 700)
    site.idle("h10", 700, 700)
    assert site.idle("h10", 1, 1) is None
    site.idle("h10", 700, 700)
    assert site.idle("h11", 1, 1)
    site.turn(after=31 * 86_400)
    assert site.idle("h11", 1, 1) is None


def test_heat_is_only_shown_and_a_liar_moves_no_floor_and_keeps_one_record():
    site = Site(tested=0)
    for number in range(10):
        site.idle(f"h{number}", 700, more=figures(80, name="load/peak_celsius"))
    for turn in range(20):
        site.idle("h10", 1e18, more=figures(*range(100), name=f"made-up/{turn}"))
    assert site.idle("h11", 690, more=figures(30, name="load/peak_celsius")) is None
    assert "median of 700" in site.idle("h12", 590)
    assert [len(each.figures()) for each in site.lifecycle.fleet.measured.hosts["h10"].results] == [101]


def test_a_slower_driver_stalls_and_pages_until_it_has_peers_of_its_own():
    site, hosts = Site(tested=20), [f"h{n}" for n in range(7)]
    site.upgrade(*hosts)
    assert [site.burn_in(host, 560, 560) for host in hosts[:6]] == ["validating"] * 5 + ["healthy"]
    assert "can neither pass nor fail" in site.notices()[0]
    assert site.notices()[0].endswith("no other host of its kind has been measured with driver 590")
    assert site.burn_in("h6", 560, 300) == "remediating"


def test_a_driver_that_is_fine_elsewhere_is_no_excuse():
    site = Site()
    site.upgrade("h10", "h11")
    assert (site.burn_in("h10", 700, 700), site.burn_in("h11", 560, 560)) == ("healthy", "remediating")


def among_noisy_peers():
    site = Site(tested=0)
    for number, value in enumerate((675, 695, 700, 705, 725)):
        site.idle(f"h{number}", value, value)
    return site


def test_among_few_noisy_peers_a_gross_outlier_fails_at_once():
    assert among_noisy_peers().burn_in("h5", 400, 700) == "remediating"


@pytest.mark.parametrize(
    ("again", "state"),
    [((700, 700), "healthy"), ((700, 590), "healthy"), ((590, 700), "validating"), ((300, 700), "remediating")],
)
def test_a_marginal_burn_in_runs_again_and_pages_only_if_the_same_figure_is_low(again, state):
    site = among_noisy_peers()
    assert (site.burn_in("h5", 590, 700), site.notices()) == ("validating", [])
    site.restart()
    site.turn(Outcome("h5", site.host("h5").order.id, "ready"))
    site.turn(Outcome("h5", site.host("h5").order.id, "done", measurements=figures(*again)))
    assert site.host("h5").state == state
    assert any(each.endswith("to rule out chance") for each in site.notices()) == (state == "validating")


def test_a_marginal_idle_test_blames_nobody_and_pages_the_second_time():
    site = among_noisy_peers()
    assert (site.idle("h5", 590, 700), site.notices()) == (None, [])
    assert (site.idle("h5", 590, 700), len(site.notices())) == (None, 1)


@pytest.mark.parametrize(("peers", "spread"), [(5, 0.1), (20, 0.05), (20, 0.1)])
def test_noise_seldom_fails_a_sound_host(peers, spread):
    assert standings(random.Random(1), peers, spread, 300, lasts=True)["outlier"] <= 1


def test_a_halved_figure_fails_in_spite_of_noise():
    assert standings(random.Random(1), 20, 0.05, 100, lasts=True, slowed_to=0.5)["outlier"] >= 98


def test_slow_peers_and_a_liar_do_not_hide_a_gross_outlier():
    column = [350.0, 360.0, *range(680, 721, 4), 1e18]
    assert is_beyond_chance(column, None, floor_of(column, Outliers()), 340, 104)


def test_a_slowdown_of_unknown_cause_stops_blaming_hosts_and_pages_once():
    site = Site(tested=20)
    assert [bool(site.idle(f"h{n}", 560, 560)) for n in range(20)] == [True] * 3 + [False] * 17
    (page,) = site.notices()
    assert page.endswith("3 of the last 5 others of its kind to be tested are as slow")
    site.turn(after=86_400)
    assert site.notices() == []


def test_a_slow_batch_does_not_pass_by_widening_the_spread():
    site = Site(tested=0)
    for number, value in enumerate((660, 675, 695, 700, 705, 725, 740)):
        site.idle(f"h{number}", value)
    assert [site.burn_in(f"h{n}", 350) for n in range(7, 16)] == ["remediating"] * 3 + ["validating"] * 6
    assert len(asyncio.run(api.outliers_page(site.model(), 99, None))["outliers"]) == 9


def test_a_slowdown_of_the_whole_kind_becomes_the_norm():
    site = Site(tested=20)
    for number in [*range(20)] * 2:
        site.idle(f"h{number}", 560, 560)
    assert {each.results[0].outcome for each in site.store.load().measured} == {"passed"}


def test_any_test_that_ran_counts_as_the_last_and_survives_a_restore():
    site = Site(tested=0)
    site.burn_in("h0")
    site.idle("h1", outcome="failed")
    site.idle("h2", outcome="no_test")
    restore_in_memory(site.store, site.now * 1000)
    site.restart()
    assert [site.tested_ms(host) > 0 for host in ("h0", "h1", "h2")] == [True, True, False]


def test_figures_follow_a_rename_go_with_their_hardware_and_never_stay_in_the_future():
    site = Site(tested=4)
    site.give("retire", "h0")
    site.turn(ReportedHost("h1", hardware_id="new", replaced_ms=site.now * 1000))
    site.turn(ListedHost("renamed", 2, former_names=("h2",), is_from_file=True))
    site.turn(after=-86_400)
    ages_ms = {each.host: site.now * 1000 - each.results[0].at_ms for each in site.store.load().measured}
    assert ages_ms == {"renamed": 5000, "h3": 4000}


def test_the_api_shows_outliers_floors_and_a_host_with_the_latest_of_each_figure():
    site = Site()
    site.burn_in("h10", 700, 700, more=(Measurement("nccl/busbw_gbps", "", 480.1),))
    for host in ("h10", "h11", "h20", "h29"):
        site.idle(host, 700, 350)
    model = site.model()
    first = asyncio.run(api.outliers_page(model, 1, None))
    rest = asyncio.run(api.outliers_page(model, 9, first["next"]))
    found = [(o["host"], o["part"], o["median"], o["floor"]) for o in first["outliers"] + rest["outliers"]]
    assert (found, rest["next"]) == ([("h10", "GPU 1", 700, 595), ("h11", "GPU 1", 700, 595)], None)
    shown = api.host_figures(model, "h10")["measurements"]
    assert [(each["value"], each["source"], each["peers"], each["is_outlier"]) for each in shown] == [
        (700, "idle", 10, False),
        (350, "idle", 10, True),
        (480.1, "burn_in", 0, False),
    ]
    assert shown[1]["quantiles"]["min"] == 700
    assert {each["no_floor"] for each in api.floors_of(model, "2 x A100")} == {"it has 1 peer, and a floor needs 5"}
    assert api.host_figures(model, "h29")["measurements"][0]["no_floor"] == "its type of GPU is unknown"
