"""What `doctor` says of roles and agents that run, and yet miss something."""

from fleethealth.consumers.api import health
from fleethealth.schemas.inventory import ReportedHost, Retirement
from fleethealth.schemas.reports import Profile
from fleethealth.schemas.roles import RoleStatus
from support import build
from support.read_model import NOW_MS, reporting


def found(model):
    problems = health.problems(model, {"triage": 1})
    return [(each.problem, each.serious) for each in problems if "is at work" not in each.problem]


def test_an_agent_that_has_read_no_gpu_is_noted_whatever_the_inventory_lists():
    model = reporting(build.hosts(4))
    model.on_inventory(ReportedHost("h0", Profile(gpu_type="H100"), boot_id="boot"))
    model.on_inventory(ReportedHost("h1", boot_id="boot"))
    model.on_inventory(ReportedHost("h2"))  # known from a signal, and not from an agent
    model.on_inventory(ReportedHost("h3", boot_id="boot"))
    model.on_inventory(Retirement("h3", True))
    assert found(model) == [("the agent has read no GPU on 1 host: h1", False)]


def test_a_role_that_has_refused_records_is_noted():
    model = reporting(build.hosts(1))
    model.on_role(RoleStatus("gateway", "g", True, 0, True, (), {"answered 202": 5}, {}), NOW_MS)
    model.on_role(RoleStatus("scanner", "s", True, 0, True, (), {"dead letters": 2}, {}), NOW_MS)
    assert found(model) == [("the scanner s has refused 2 records since it started", False)]
