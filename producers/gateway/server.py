"""Runs the gateway's routes on uvicorn."""

import asyncio
import gc
import ipaddress
import logging
import socket
import threading
from pathlib import Path

import uvicorn
import uvloop

from fleethealth.infra import kafka
from fleethealth.infra.inventory_topic import inventory_records
from fleethealth.infra.tokens import Verifier
from fleethealth.producers.gateway.routes import Routes
from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.inventory import Inventory
from fleethealth.schemas.settings import Gateway, Settings
from fleethealth.schemas.topics import Topics

log = logging.getLogger(__name__)

_IDLE_CONNECTION_SECONDS = 30  # over the heartbeat interval, so that each host needs one TLS handshake


def url_of(gateway: Gateway) -> str:
    address = f"[{gateway.listen}]" if ":" in gateway.listen else gateway.listen
    return f"{'https' if gateway.tls_certificate else 'http'}://{address}:{gateway.port}"


def check_settings(gateway: Gateway) -> None:
    try:
        is_loopback = gateway.listen == "localhost" or ipaddress.ip_address(gateway.listen).is_loopback
    except ValueError:
        raise BadInput(f"gateway.listen: {gateway.listen!r} is not an IP address") from None
    if not is_loopback and not gateway.key_file:
        raise BadInput(
            f"the gateway listens on {gateway.listen} only with tokens: "
            "make a key file with `fleethealth token issue`, and set gateway.key_file"
        )
    if bool(gateway.tls_certificate) != bool(gateway.tls_key):
        raise BadInput("TLS needs both gateway.tls_certificate and gateway.tls_key")
    if not is_loopback and not gateway.tls_certificate:
        log.warning("tokens cross the network in the clear unless something in front of this gateway ends TLS")


def run_gateway(settings: Settings, stop: threading.Event) -> None:
    gateway = settings.gateway
    verifier = Verifier(Path(gateway.key_file)) if gateway.key_file else None
    feed = kafka.Reader.of(settings, Topics(settings).inventory)
    inventory = Inventory(inventory_records(feed.to_end()))
    config = uvicorn.Config(
        Routes(settings, inventory, verifier),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=int(gateway.kafka_seconds) + 2,
        ssl_certfile=gateway.tls_certificate or None,
        ssl_keyfile=gateway.tls_key or None,
    )
    try:
        config.load()
    except OSError as error:
        raise BadInput(
            f"cannot use {gateway.tls_certificate} and {gateway.tls_key} for TLS: {error.strerror}"
        ) from None
    try:
        family = socket.AF_INET6 if ":" in gateway.listen else socket.AF_INET
        listener = socket.create_server((gateway.listen, gateway.port), family=family)
    except OSError as error:
        raise Unavailable(f"cannot listen at {url_of(gateway)}: {error.strerror}") from None
    server = uvicorn.Server(config)

    async def serve() -> None:
        serving = asyncio.create_task(server.serve([listener]))
        while not serving.done():
            server.should_exit |= stop.is_set()
            for record in inventory_records(feed.poll(most=2000)):
                inventory.apply(record)
            if verifier is not None:
                verifier.refresh()
            await asyncio.wait([serving], timeout=0.25)
        await serving

    gc.freeze()  # a large inventory is not worth walking at every collection
    gc.set_threshold(50_000)  # nor are requests in flight, which make no cycles
    log.info("listening at %s", url_of(gateway))
    uvloop.run(serve())
