"""One process of a gateway: its connections, and what it follows to judge their requests."""

import asyncio
import gc
import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path

import uvloop

from fleethealth.infra.http.server import allow_many_files, tls_context
from fleethealth.infra.http.tokens import Verifier
from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.inventory import InventoryFeed
from fleethealth.infra.vitals import Vitals
from fleethealth.producers.gateway.acceptor import Acceptor
from fleethealth.producers.gateway.connection import Connection, Shared
from fleethealth.producers.gateway.limits import Limits, Table
from fleethealth.producers.gateway.orders import OrderBook
from fleethealth.producers.gateway.routes import Routes
from fleethealth.producers.gateway.tls import Tls
from fleethealth.schemas.inventory import Inventory, InventoryRecord, ReportedHost
from fleethealth.schemas.reports import Profile
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.topics import Topics

_CHORE_SECONDS = 0.25
_SWEEP_SECONDS = 2
_STOP_SECONDS = 7


class _Names(Inventory):
    """Of what a host says of itself, it keeps only what goes into an order."""

    def apply(self, record: InventoryRecord) -> None:
        if isinstance(record, ReportedHost):
            profile = Profile(cluster=record.profile.cluster, gpu_count=record.profile.gpu_count)
            record = ReportedHost(record.host, profile)
        super().apply(record)


class Worker:
    def __init__(self, settings: Settings, vitals: Vitals, limits: Table) -> None:
        self._tls: ssl.SSLContext | None = tls_context(settings.http)
        self._verifier = Verifier(Path(settings.http.key_file), vitals.counts) if settings.http.key_file else None
        self._feed = InventoryFeed(settings, _Names())
        self._states, self._orders = clients.Reader.of(settings, Topics(settings).hosts), OrderBook()
        self._orders.follow(self._states.to_end())
        inventory, shared_limits = self._feed.inventory, Limits(settings.gateway, limits)
        self._routes = Routes(settings, inventory, self._orders.get, self._verifier, vitals, shared_limits)
        self._shared = Shared(self._routes, most_kept=allow_many_files() * 9 // 10 - 50)
        self._sweep_at = 0.0

    def serve(self, listener: socket.socket, goes_on: Callable[[bool], bool]) -> None:
        """`goes_on` is told a few times a second whether Kafka is taking reports."""
        gc.freeze()  # a large inventory is not worth walking at every collection
        uvloop.run(self._serve(listener, goes_on))

    async def _serve(self, listener: socket.socket, goes_on: Callable[[bool], bool]) -> None:
        shared, tls = self._shared, self._tls
        self._do_chores()
        acceptor = Acceptor(
            listener, lambda: Tls(Connection(shared), tls) if tls else Connection(shared), has_tls=bool(tls)
        )
        while goes_on(self._routes.reaches_kafka()):
            await asyncio.sleep(_CHORE_SECONDS)
            self._do_chores()
        acceptor.close()
        shared.most_kept, deadline = 0, time.monotonic() + _STOP_SECONDS
        while any(each.is_waiting for each in shared.connections) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def _do_chores(self) -> None:
        shared, routes, inventory = self._shared, self._routes, self._feed.inventory
        for record in self._feed.poll(most=2000):
            # What a known host says of itself changes no name.
            routes.edition += not (isinstance(record, ReportedHost) and record.host in inventory)
            inventory.apply(record)
        self._orders.follow(self._states.poll(most=2000))
        if self._verifier is not None:
            routes.edition += self._verifier.refresh()
        routes.fit_to(len(shared.connections))
        shared.now = now = time.monotonic()
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            for connection in [each for each in shared.connections if each.close_at < now]:
                connection.expire()
