import re
import tomllib
from pathlib import Path

import msgspec
import pytest

from fleethealth.infra.config import load_settings, setting_paths
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.settings import OwnBudget, Settings
from fleethealth.stack import role_process

DOCS = Path(__file__).parents[3] / "docs"
RULES = ["hardware", "job", "machine", "link", "flapping", "suspect", "confirmed", "outage", "silence", "correlated"]


@pytest.fixture
def load(tmp_path):
    def from_text(text, **environ):
        (tmp_path / "f.toml").write_text(text)
        return load_settings(tmp_path / "f.toml", environ)

    return from_text


def test_all_ten_rules_take_a_mode(load):
    rules = load("".join(f'[rules.{name}]\nmode = "shadow"\n' for name in RULES)).rules
    assert {getattr(rules, name).mode for name in RULES} == {"shadow"}


def test_variables_override_the_file(load):
    settings = load(
        '\ufeffMode = "Simulate"\r\n[budget]\r\nmax_cordoned = 3\r\nmax-out-of-service = ["5%", 40]',
        FLEETHEALTH_BUDGET_MAX_CORDONED="7%",
        FLEETHEALTH_RULES__JOB__HOSTS="5",
        FLEETHEALTH_BOOTSTRAP="127.0.0.1:9",
        FLEETHEALTH_GATEWAY_SERVICE_PORT="80",
        FLEETHEALTH_GATEWAY_PORT="tcp://192.0.2.1:80",
    )
    assert (settings.mode, settings.bootstrap, settings.rules.job.hosts) == ("simulate", "127.0.0.1:9", 5)
    assert (settings.budget.max_cordoned, settings.budget.max_out_of_service) == ("7%", ("5%", 40))


@pytest.mark.parametrize(
    ("text", "environ", "message"),
    [
        ("[budget]\nmax_cordond = 1", {}, "f.toml: unknown setting 'budget.max_cordond'; did you mean 'max_cordoned'"),
        ("[rules.hardwear]", {}, "did you mean 'hardware'"),
        ("hold_seconds = 1", {}, "did you mean 'repair.hold_seconds'"),
        ("[clusters.a]\nhold_seconds = 1", {}, "did you mean 'clusters.a.repair.hold_seconds'"),
        ("[clusters.a.budget.hooks]", {}, "max_cordoned, max_out_of_service"),
        ("[clusters.a]\nbootstrap = 1", {}, "repair, scheduler (there is a setting 'bootstrap')"),
        ("[redfish]\nhold_seconds = 1", {}, "(there is a setting 'repair.hold_seconds')"),
        ('[agent]\nca_file = "x"', {}, "(there is a setting 'ca_file', which goes above the file's first table)"),
        ('url = "example.org:8470"', {}, "url: it must begin with http:// or https://"),
        ('mode = "fix"', {}, "mode: 'fix' is not one of"),
        ('[budget]\nmax_cordoned = "150%"', {}, "max_cordoned: '150%' is not a count"),
        ("[budget]\nmax_cordoned = -1", {}, "max_cordoned"),
        ("[budget]\nmax_cordoned = 0.25", {}, "budget.max_cordoned"),
        ("[rules.job]\nwindow_seconds = nan", {}, "rules.job.window_seconds"),
        ("[rules.silence]\ndead_seconds = 10", {}, "must each exceed"),
        ("[pools.a.budget]\nmax_cordond = 1", {}, "'pools.a.budget.max_cordond'; did you mean 'max_cordoned'"),
        ("[clusters.a.repair]\nhold_second = 1", {}, "'clusters.a.repair.hold_second'; did you mean 'hold_seconds'"),
        ("[pools.a.scheduler]", {}, "'pools.a.scheduler'; known: budget, burn_in, hooks, idle_tests, mode, repair"),
        ('[pools.a]\nmode = "fix"', {}, "pools.a.mode: 'fix' is not one of"),
        ('[pools.a]\n[pools.b.budget]\nmax_cordoned = "150%"', {}, "pools.b.budget: max_cordoned: '150%' is not"),
        ("[clusters.a.repair]\nhold_seconds = -1", {}, "clusters.a.repair.hold_seconds: Expected"),
        ('[pools.a.hooks.rebot]\ncommand = ["x"]', {}, "pools.a: unknown hook 'rebot'; did you mean 'reboot'"),
        ("budget = 3", {}, "must be a table"),
        ("version = 2", {}, "version"),
        ("[budget\n", {}, "line 1"),
        ("", {"FLEETHEALTH_BOOTSRAP": "x"}, "did you mean FLEETHEALTH_BOOTSTRAP"),
        ("", {"FLEETHEALTH_REPAIR_HOLD_SECONDS": "long"}, "repair.hold_seconds"),
    ],
)
def test_a_bad_setting_is_named(load, text, environ, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load(text, **environ)


@pytest.mark.parametrize(("table", "place"), [("Pools", ("west", "East")), ("Clusters", ("East", None))])
def test_own_settings_forgive_letter_case_and_survive_the_copy_for_a_role(load, tmp_path, table, place):
    settings = load(
        f'[{table}.East]\nMode = "Cordon"\nRepair = {{ Hold-Seconds = 0 }}\nHooks.reboot = {{ Command = ["x"] }}\n'
        'Budget = { Max-Cordoned = "3", Drains_Per_Hour = ["5%", 2] }\n'
        'Burn-In = { Tests = [], Python = "3", Bandwidth-Floors = { H100 = 400 } }'
    )
    own = settings.of(*place)
    assert (own.mode, own.repair.hold_seconds, own.repair.stale_seconds) == ("cordon", 0, 300)
    assert (own.burn_in.python, own.burn_in.bandwidth_floors, list(own.hooks)) == ("3", {"H100": 400}, ["reboot"])
    assert getattr(settings, table.lower())["East"].budget == OwnBudget(max_cordoned=3, drains_per_hour=("5%", 2))
    role_process("api", settings, tmp_path)
    assert load_settings(tmp_path / "run" / "api.json", {}) == settings


def paths_in(tree, place=()):
    for key, value in tree.items():
        yield (*place, key)
        yield from paths_in(value, (*place, key)) if isinstance(value, dict) else ()


def test_the_manual_shows_every_key_of_an_own_budget():
    rows = re.findall(r"^\| (`.*?) \|", (DOCS / "pools.md").read_text(), re.MULTILINE)
    assert set(OwnBudget.__struct_fields__) <= set(re.findall(r"`(\w+)`", " ".join(rows)))


def test_the_manual_shows_every_setting_with_its_default(load):
    manual = (DOCS / "settings.md").read_text()
    example = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)[-1]
    assert msgspec.to_builtins(load(example)) == msgspec.to_builtins(Settings())
    assert {keys for keys, _ in setting_paths()} - set(paths_in(tomllib.loads(example))) == set()
