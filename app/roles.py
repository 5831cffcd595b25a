"""Starts each role. A role's libraries are imported only by the process that runs it."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fleethealth.infra.http.tokens import Verifier
from fleethealth.infra.kafka.admin import Admin
from fleethealth.infra.vitals import Vitals
from fleethealth.schemas.settings import Settings


def scanner(settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
    from fleethealth.streams.scanner.role import Scanner

    Scanner(settings, stop, vitals).run()


def triage(settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
    from fleethealth.streams.triage.faust.role import run_triage

    run_triage(settings, stop, vitals)


def controller(settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
    from fleethealth.consumers.controller.kafka import run_controller

    run_controller(settings, stop, vitals)


def metrics(settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
    from fleethealth.consumers.metrics.role import run_metrics

    run_metrics(settings, stop, vitals)


def gateway(settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
    from fleethealth.producers.gateway.role import run_gateway

    run_gateway(settings, stop, vitals)


def api(settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
    """It takes agents' reports too, so that a small site needs one port."""
    from fleethealth.consumers.api.access import Access
    from fleethealth.consumers.api.feed import Feed
    from fleethealth.consumers.api.model import ReadModel
    from fleethealth.consumers.api.routes import create_app
    from fleethealth.infra.http.asgi import serve
    from fleethealth.producers.gateway.asgi import serve_report
    from fleethealth.producers.gateway.routes import Routes
    from fleethealth.streams.diagnosis.folding import folded

    verifier = Verifier(Path(settings.http.key_file), vitals.counts) if settings.http.key_file else None
    admin, model = Admin(settings), ReadModel(settings)
    feed = Feed(settings, model, vitals)
    counts = {
        "scanner": admin.partition_count(admin.topics.signals),
        "triage": admin.partition_count(admin.topics.faults),
    }
    for_people = create_app(model, feed, Access(verifier), vitals, counts, draw=folded)
    for_agents = partial(serve_report, Routes(settings, model.inventory, model.order_of, verifier, vitals))

    async def application(scope: Any, receive: Any, send: Any) -> None:
        is_report = scope["method"] == "POST" and scope["path"].endswith(("/heartbeat", "/signals", "/results"))
        await (for_agents if is_report else for_people)(scope, receive, send)

    def chore() -> float:
        if verifier is not None:
            verifier.refresh()
        return feed.follow()

    serve(application, settings.http, stop, chore)


RUNNERS: dict[str, Callable[[Settings, threading.Event, Vitals], None]] = {
    runner.__name__: runner for runner in (gateway, scanner, triage, controller, api, metrics)
}
