"""The API and the operator's commands, with every role behind them."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from msgspec.structs import replace

from fleethealth.infra.http.tokens import Holder, changing_keys
from fleethealth.schemas.control import Event
from support import build
from support.in_process import run
from support.live import wait_for

QUICK = {"simulation": {"drain_seconds": 0, "repair_seconds": 0, "burn_in_seconds": 0}, "repair": {"hold_seconds": 0}}


def start_all(live, hosts, **changes):
    live.configure(hosts, **changes)
    live.start()
    live.start_api()
    wait_for(live.leader, "a leader")


def names(live, query):
    return [host["host"] for host in live.get(f"/v1/hosts?{query}")["hosts"]]


def test_a_scheduler_gets_its_answer_and_a_new_api_gives_the_same(live):
    start_all(live, build.hosts(10, gpu_type=lambda n: "NVIDIA H100 80GB" if n < 8 else "NVIDIA GH100"), mode="observe")
    for n in range(1, 10):
        assert live.call(f"/v1/hosts/h{n}/heartbeat", {"running_jobs": ["train"] * (n == 1)})[0] == 202
    live.call("/v1/hosts/h2/signals", {"kind": "off_bus"})
    live.call("/v1/hosts/h3/maintenance", {"reason": "cabling", "seconds": 3600})
    query = "state=healthy&gpu_type=h100&free=true"
    wait_for(lambda: names(live, query) == ["h4", "h5", "h6", "h7"], "the free hosts")
    wait_for(lambda: names(live, "reporting=false") == ["h0"], "word of the other hosts")
    assert live.get("/v1/hosts/h0")["presence"] == "never"

    live.call("/v1/hosts/h1/heartbeat", {})
    wait_for(lambda: "h1" in names(live, query), "the job's end")
    first = live.get(f"/v1/hosts?{query}&limit=3")
    second = live.get(f"/v1/hosts?{query}&limit=3&cursor={first['next']}")
    assert ([host["host"] for host in first["hosts"] + second["hosts"]], second["next"]) == (names(live, query), None)

    routes = ("/v1/hosts", "/v1/hosts/h2/history", "/v1/verdicts?rule=hardware", "/v1/budget", "/v1/rules")
    before = [live.get(route) for route in routes]
    assert [event["type"] for event in before[1]["events"]] == ["verdict", "transition"]
    assert {"cluster": "default", "limit": "max_cordoned", "used": 1, "allowed": 2} in before[3]["limits"]
    live.children["api"].kill()
    live.start_api()
    assert [live.get(route) for route in routes] == before


def test_of_two_commands_that_expect_one_version_exactly_one_wins(live):
    start_all(live, build.hosts(10))
    with ThreadPoolExecutor(2) as pool:
        for n in range(10):
            race = [
                pool.submit(live.call, f"/v1/hosts/h{n}/{verb}", {"reason": verb, "expected_version": 0})
                for verb in ("cordon", "drain")
            ]
            assert sorted(attempt.result()[0] for attempt in race) == [200, 409]

    for path, body, status, why in [
        ("/v1/hosts/nobody/cordon", {"reason": "x"}, 404, "nobody"),
        ("/v1/hosts/h1/cordon", {}, 422, "reason"),
        ("/v1/hosts/h1/cordon", {"reason": "x", "expected_verison": 1}, 422, "expected_verison"),
        ("/v1/hosts/h1/maintenance", {"reason": "x"}, 422, "seconds"),
        ("/v1/hosts/h1/cordon", None, 405, "POST"),
        ("/v1/hosts?limit=0", None, 422, "limit"),
    ]:
        answer = live.call(path, body)
        assert (answer[0], why in answer[1]["error"]) == (status, True)
    assert live.call("/v1/hosts/h1/cordon", {"reason": "x"}, Origin="http://example.org")[0] == 403
    assert live.call("/v1/hosts", Host="example.org")[0] == 403


def test_roles_by_token_and_commands_recorded_under_the_tokens_name(live, tmp_path):
    with changing_keys(tmp_path / "keys.json", create=True) as keys:
        tokens = {
            role: keys.issue(Holder(role, "h1" if role == "agent" else f"the-{role}"))
            for role in ("agent", "reader", "operator")
        }
    start_all(live, build.hosts(4), http={"key_file": str(tmp_path / "keys.json")})

    def statuses(path, body=None):
        return [live.call(path, body, Authorization=f"Bearer {token}")[0] for token in ("", *tokens.values())]

    assert statuses("/v1/hosts") == statuses("/metrics") == [401, 403, 200, 200]
    assert statuses("/v1/hosts/h1/cordon", {"reason": "fan", "actor": "someone else"}) == [401, 403, 403, 200]
    assert statuses("/v1/hosts/h1/heartbeat", {}) == [401, 202, 403, 403]
    assert statuses("/v1/certifications") == [401, 403, 200, 200]
    assert statuses("/v1/certifications", {"hosts": ["h1"], "reason": "x"}) == [401, 403, 403, 409]
    assert statuses("/v1/certifications/none/abort", {"reason": "x"}) == [401, 403, 403, 404]
    assert statuses("/readyz") == [200] * 4
    (tmp_path / "token").write_text(tokens["reader"])
    assert "the-operator: fan" in live.cli("history", "h1", "--token-file", tmp_path / "token").stdout
    assert "use --token-file" in live.cli("hosts").stderr
    refused = live.cli("cordon", "h1", "--reason", "x", "--token-file", tmp_path / "token").stderr
    assert "needs the role operator, and the token's is reader; issue one with `fleethealth token issue" in refused


def test_ranges_explanations_tickets_and_odd_names(live):
    odd = "<img src=x onerror=alert(1)>/=1+1'"
    start_all(live, build.hosts(16), budget=build.NO_LIMITS | {"max_out_of_service": 1}, **QUICK)
    assert live.cli("cordon", "h[10-12]", "--reason", "rack work").stdout.count("it is cordoned") == 3
    assert live.cli("quarantine", "h9", "--reason", "smells burnt").returncode == 0
    assert "smells burnt" in wait_for(lambda: live.get("/v1/tickets")["tickets"], "a ticket")[0]["reason"]
    assert names(live, "state=broken") == ["h9"]
    assert len(live.cli("hosts", "h[9-13]", "--state", "cordoned", "--json").stdout.splitlines()) == 3

    live.reporter.signal("off_bus", host=odd, detail="\x1b[2Jgone")
    for n in range(3):
        live.reporter.signal("app_fault", host=f"h{n}", job="train")
        live.reporter.signal("link_flap", host=f"h{n}")
    wait_for(
        lambda: live.get("/v1/incidents")["incidents"] and live.get("/v1/events?type=blocked")["events"], "the verdicts"
    )
    assert live.get(f"/v1/hosts/{quote(odd, safe='')}")["state"] == "cordoned"

    text = live.cli("explain", odd).stdout
    for part in (
        "hardware rule: off_bus",
        "Waiting: max_out_of_service (1)",
        "fleethealth drain '<img",
        "five-second window:",
    ):
        assert part in text
    assert "\x1b" not in text
    job = json.loads(live.cli("explain", "--job", "train", "--json").stdout)
    assert (len(job["verdicts"][0]["evidence"]), sum(window["signals"] for window in job["windows"])) == (3, 3)
    assert (job["story"]["cause"], job["story"]["link"]) == ("link", "leaf-0")
    assert "Check the switch" in live.cli("explain", "--link", "leaf-0").stdout
    assert live.cli("explain", "nobody").returncode == 2


def test_the_story_of_a_job_that_a_host_brought_down(live):
    start_all(live, build.hosts(4), mode="observe")
    job = "vision/train/7"
    for n in range(3):
        live.call(f"/v1/hosts/h{n}/heartbeat", {"running_jobs": [job]})
    wait_for(lambda: live.call(f"/v1/jobs/{job}")[1].get("running_count") == 3, "the heartbeats")
    live.call(f"/v1/jobs/{job}/assignments", {"hosts": ["h0", "h1", "h2"]})
    live.call("/v1/hosts/h1/signals", {"kind": "off_bus", "gpu": 3, "detail": "Xid 79\x1b[2J"})
    for host in ("h0", "h2"):
        live.call(f"/v1/hosts/{host}/signals", {"kind": "app_fault", "job": job, "owner": "vision"})

    def whole():
        story = live.get(f"/v1/jobs/{quote(job, safe='')}")
        return story["victim_count"] == 2 and "transition" in [step["kind"] for step in story["steps"]] and story

    story = wait_for(whole, "the story")
    assert (story["owner"], story["cause"], story["first_failure"]["host"]) == ("vision", "host", "h1")
    text = run("explain", "--job", job, "--url", live.settings.url).out
    for part in ("Culprits  h1", "Victims   h0, h2", "given epoch 1", "cordoned h1 (only on paper, in observe mode)"):
        assert part in text
    assert "\x1b" not in text
    assert (live.call("/v1/jobs/vision/other")[0], live.call("/v1/jobs/x/assignments")[0]) == (404, 405)
    assert "No job 'other' is in a heartbeat" in run("explain", "--job", "other", "--url", live.settings.url).out


def test_a_suggested_command_reaches_no_host_but_its_own(live):
    start_all(live, build.hosts(4), mode="observe", budget=build.NO_LIMITS)

    def cli(verb, *arguments):
        return build.fleethealth(verb, "--config", live.config_file(), *arguments)

    odd = ["h[0-1]", "h2,h3", "-h"]
    for host in odd:
        live.reporter.signal("off_bus", host=host)
    wait_for(lambda: set(names(live, "state=cordoned")) == set(odd), "the cordons")
    for host in odd:
        advice = json.loads(cli("explain", "--json", "--", host).stdout)["next"]
        done = cli(*shlex.split(re.findall("`fleethealth (.*?)`", advice)[0]))
        assert [line.partition(": ")[0] for line in done.stdout.splitlines()] == [host], done.stderr
    assert names(live, "state=cordoned") == []
    status, answer = live.call("/v1/hosts/h0/retire", {"reason": "x"}, **{"Content-Type": "text/plain"})
    assert (status, "Content-Type: application/json" in answer["error"]) == (422, True)


def test_doctor_finds_what_is_wrong_and_then_nothing(live):
    live.configure(build.hosts(2))
    live.start("scanner", "triage")
    live.start_api()

    def problems():
        return " | ".join(each["problem"] for each in live.get("/v1/doctor")["problems"])

    wait_for(
        lambda: problems() == "no controller is at work | 2 hosts never sent a heartbeat: h0, h1", "the first findings"
    )
    assert live.cli("doctor").returncode == 1
    live.start("controller")
    for host in ("h0", "h1"):
        live.reporter.goodbye(host=host)
    wait_for(lambda: not problems(), "a clean bill")
    assert "No problem found" in live.cli("doctor").stdout

    live.settings = build.settings(live.settings, budget={"max_cordoned": 1})
    live.start("triage-2")
    wait_for(lambda: "the setting `budget`" in problems() and "has no cluster to serve" in problems(), "the odd worker")


def test_pools_from_the_command_line_and_the_closing_of_an_incident(live):
    hosts = [replace(host, pool="inference" if n < 8 else "training") for n, host in enumerate(build.hosts(16))]
    pools = {"inference": {"mode": "simulate", "budget": {"max_out_of_service": 1}}, "traning": {"mode": "cordon"}}
    start_all(live, hosts, mode="observe", budget=build.NO_LIMITS, pools=pools, simulation={"drain_seconds": 3600})
    live.reporter.signal("off_bus", host="h0")
    wait_for(lambda: names(live, "state=draining"), "the pool's one drain")
    for host in ("h1", "h8"):
        live.reporter.signal("off_bus", host=host)
    wait_for(lambda: names(live, "state=cordoned") == ["h1", "h8"] and live.get("/v1/doctor")["limits"], "the wait")
    limit = "max_out_of_service (1) is reached in pool inference, under its own budget"
    assert names(live, "pool=inference&state=cordoned") == ["h1"]
    assert live.get("/v1/budget")["own_limits"] == live.get("/v1/overview")["own_budget"] != []

    for command, parts in {
        "hosts h[0-1] --pool inference": ["POOL", limit],
        "explain h1": ["pool inference; its mode is simulate, set by the pool", f"Waiting: {limit}"],
        "doctor": [f"Limit: {limit}\n  it blocks 1 host: h1", "[pools.traning] matches no host"],
        "mode repair --cluster default": ["h8", "The pool inference is left out", "under [clusters.default]"],
        "mode repair --pool inference": [f"wait ({limit})", "under [pools.inference]"],
    }.items():
        text = live.cli(*command.split()).stdout
        assert [part for part in parts if part not in text] == [], text
    assert live.call("/v1/preview?mode=repair&pool=Inference") == (
        404,
        {"error": "no pool is named 'Inference'; did you mean 'inference'?"},
    )
    assert live.call("/v1/preview?mode=repair&pool=inference&cluster=default")[0] == 422

    for n in range(12, 16):
        live.reporter.signal("link_flap", host=f"h{n}")
    wait_for(lambda: live.get("/v1/incidents")["incidents"], "the incident")
    assert live.cli("close", "leaf-0", "--reason", "the switch is gone").returncode == 0
    live.send(live.topics.events, Event(1000, "clock", "controller", "the log's clock stepped back by 1 h"))
    wait_for(lambda: live.get("/v1/events?type=clock")["events"], "the clock's event")
    history = live.cli("history").stdout
    assert [part for part in ("incident closed", "the switch is gone", "stepped back") if part not in history] == []
