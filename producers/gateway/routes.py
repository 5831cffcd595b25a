"""The agents' routes: who may send what, and the answer. They use callbacks, since a task for each request is dear."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence

import msgspec
from confluent_kafka import KafkaError, Message
from msgspec import Struct

from fleethealth.infra.http.tokens import Forged, Verifier
from fleethealth.infra.vitals import Vitals
from fleethealth.producers.gateway.appender import Appender, Report
from fleethealth.producers.gateway.bodies import Bodies
from fleethealth.producers.gateway.limits import Limits, key_of
from fleethealth.producers.gateway.messages import ACCEPTED, Answer, Head, Refusal, too_large
from fleethealth.schemas.control import Order
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.heartbeat_layout import MEDIA_TYPE, OFFER
from fleethealth.schemas.inventory import Inventory
from fleethealth.schemas.reports import MAX_NAME_CHARS, MAX_REPORT_BYTES, HandedOrder
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.topics import Topics

log = logging.getLogger(__name__)

_ENCODED = MEDIA_TYPE.encode()
_ACCEPTED_AS_JSON = Answer(202, b"", ((b"accept-post", f"application/json, {OFFER}".encode()),))
_LEAST_GATHER_SECONDS, _MOST_GATHER_SECONDS = 0.01, 0.05
# A connection carries one request at a time, so a long wait would hold back a proxy that has only a few.
_GATHER_SECONDS_PER_CONNECTION = 40e-6

Reply = Callable[[Answer], None]


class _Route(Struct, frozen=True):
    name: str
    read: Callable[[bytes, str], list[bytes]]
    appender: Appender
    most_bytes: int
    paced_over_bytes: int
    heartbeat_answer: Answer | None = None


class Pass(Struct, gc=False):
    """Where a request goes and whose it is. It holds for each like request, while the routes' `edition` stays."""

    route: _Route
    host: str
    limit_key: int
    edition: int


class Routes:
    def __init__(
        self,
        settings: Settings,
        inventory: Inventory,
        order_of: Callable[[str], Order | None],
        verifier: Verifier | None,
        vitals: Vitals,
        limits: Limits | None = None,
    ) -> None:
        self.edition = 0  # to be raised when a name or a token may have come to mean something else
        self.counts, self._vitals = vitals.counts, vitals
        self._inventory, self._order_of, self._verifier = inventory, order_of, verifier
        self._limits = limits or Limits(settings.gateway)
        self._failed_at = -math.inf
        self._gathered: list[_Report] = []
        self._gather_seconds = _LEAST_GATHER_SECONDS
        topics, bodies, most = Topics(settings), Bodies(inventory, order_of, vitals.counts), MAX_REPORT_BYTES
        heartbeats = Appender(settings, topics.heartbeats, linger_ms=3)
        self._encoded = _Route("heartbeat", bodies.encoded_heartbeat, heartbeats, most, 16 * 1024, ACCEPTED)
        routes = (
            msgspec.structs.replace(self._encoded, read=bodies.heartbeat, heartbeat_answer=_ACCEPTED_AS_JSON),
            _Route("signals", bodies.signals, Appender(settings, topics.signals), 4 * most, 2 * 1024),
            _Route("results", bodies.result, Appender(settings, topics.commands), 4 * most, 16 * 1024),
        )
        self._routes = {route.name: route for route in routes}

    def reaches_kafka(self) -> bool:
        """By recent failures alone, so that a gateway which is sent nothing becomes ready again."""
        return time.monotonic() - self._failed_at > 15

    def fit_to(self, connections: int) -> None:
        seconds = connections * _GATHER_SECONDS_PER_CONNECTION
        self._gather_seconds = min(max(seconds, _LEAST_GATHER_SECONDS), _MOST_GATHER_SECONDS)

    def admit(self, head: Head) -> Pass | Answer:
        """An answer means that the body is not wanted. Otherwise the request has been counted against its host."""
        try:
            if head.path == "/readyz" and not self._vitals.status().ready:
                raise Refusal(503, "Kafka is not taking reports")
            if head.path in ("/healthz", "/readyz"):
                return Answer(200, b'{"ok":true}')
            admitted = self._pass_for(head)
        except Refusal as refusal:
            return refusal.answer
        if wait_seconds := self._limits.wait_seconds(admitted.limit_key, time.monotonic()):
            return _too_often(admitted.host, wait_seconds)
        return too_large(admitted.route.most_bytes).answer if head.body_bytes > admitted.route.most_bytes else admitted

    def take(self, admitted: Pass, body: bytes, reply: Reply, is_counted: bool = True) -> None:
        """`reply` is called once, now or later. A request that has not come through `admit` is yet to be counted."""
        report = _Report(self, admitted, admitted.host, body, reply, is_counted)
        if admitted.route.heartbeat_answer is None:
            self._pass_on([report])
            return
        # Heartbeats wait for each other, since checking and sending many at once costs far less here and in Kafka.
        if not self._gathered:
            asyncio.get_running_loop().call_later(self._gather_seconds, self._pass_on_gathered)
        self._gathered.append(report)

    def _pass_on_gathered(self) -> None:
        reports, self._gathered = self._gathered, []
        self._pass_on(reports)

    def _pass_on(self, reports: list["_Report"]) -> None:
        """They are all for one topic."""
        ready, now, wait_seconds_of = list[Report](), time.monotonic(), self._limits.wait_seconds
        for report in reports:
            admitted = report.admitted
            if not report.is_counted and (wait_seconds := wait_seconds_of(admitted.limit_key, now)):
                report.reply(_too_often(report.host, wait_seconds))
            elif len(report.body) > admitted.route.paced_over_bytes and not report.is_its_turn:
                report.is_counted = report.is_its_turn = True
                delay_seconds = self._limits.delay_seconds(admitted.limit_key, now)
                asyncio.get_running_loop().call_later(delay_seconds, self._pass_on, [report])
            else:
                try:
                    report.values = values = admitted.route.read(report.body, report.host)
                except Exception as error:
                    report.reply(_unreadable(report.host, error))
                    continue
                report.unconfirmed = len(values)
                if values:
                    ready.append(report)
                else:
                    report.reply(self.accepted(admitted.route, report.host, 0))
        if ready:
            reports[0].admitted.route.appender.append(ready)

    def accepted(self, route: _Route, host: str, count: int) -> Answer:
        if (answer := route.heartbeat_answer) is None:
            return Answer(202, b'{"accepted":%d}' % count)
        order = self._order_of(host)
        return Answer(202, self._handed(order), answer.extra_headers) if order and order.is_on_offer else answer

    def not_taken(self, problem: str) -> Answer:
        self._failed_at = time.monotonic()
        return Refusal(503, f"Kafka has not taken it: {problem}", retry_after="2").answer

    def _pass_for(self, head: Head) -> Pass:
        name, _, last_part = head.path.removeprefix("/v1/hosts/").rpartition("/")
        if not head.path.startswith("/v1/hosts/") or (route := self._routes.get(last_part)) is None:
            raise Refusal(404, "the routes are POST /v1/hosts/{id}/heartbeat, /signals and /results")
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise Refusal(404, f"a host's name has 1 to {MAX_NAME_CHARS} characters")
        if head.method != "POST":
            raise Refusal(405, "use POST", allow="POST")
        name = self._authorised(head, name)
        try:
            host = self._inventory.admit(name)
        except BadInput as error:
            raise Refusal(409, error) from None
        if route.name == "heartbeat" and head.media_type == _ENCODED:
            route = self._encoded
        # A limit for each route, so that a storm of signals cannot make its host look silent.
        return Pass(route, host, key_of(route.name, self._inventory.identity(host)), self.edition)

    def _authorised(self, head: Head, name: str) -> str:
        """The name to go by. A stranger gets the spelling of its token, which a person chose."""
        if self._verifier is None:
            if head.has_origin:  # or any page open in a browser on this machine could report faults
                raise Refusal(403, "requests from web pages are refused")
            return name
        try:
            holder = self._verifier.verify_header(head.authorisation)
        except Forged as error:
            raise Refusal(401, error, www_authenticate="Bearer") from None
        identity = self._inventory.identity
        if holder.role != "agent" or (holder.name != name and identity(holder.name) != identity(name)):
            problem = f"this token is for the {holder.role} {holder.name!r}, not the agent of {name!r}"
            advice = "for that name, or set agent.host" if holder.role == "agent" else "for that host, with no --role"
            raise Refusal(403, f"{problem}; issue a token {advice}")
        return name if name in self._inventory else holder.name

    def _handed(self, order: Order) -> bytes:
        """Its time is given as what is left, since the host's clock may be wrong."""
        seconds_left = order.deadline_ms / 1000 - time.time()
        cluster, pool = self._inventory.cluster(order.host), self._inventory.pool(order.host)
        gpu_count = self._inventory.profile(order.host).gpu_count
        handed = HandedOrder(
            order.attempt, order.action, order.handed_epoch, order.boot_id, seconds_left, cluster, pool, gpu_count
        )
        return msgspec.json.encode({"order": handed})


def _too_often(host: str, wait_seconds: float) -> Answer:
    return Refusal(429, f"{host} is sending too often", retry_after=str(math.ceil(wait_seconds))).answer


def _unreadable(host: str, error: Exception) -> Answer:
    """Never a 500, which an agent would retry for ever while its other signals waited."""
    if isinstance(error, Refusal):
        return error.answer
    if isinstance(error, BadInput):
        return Refusal(422, error).answer
    log.error("a report of %s could not be read", host, exc_info=error)
    return Refusal(422, f"the body could not be read: {type(error).__name__}").answer


class _Report(Struct, gc=False):
    """A request on its way to Kafka."""

    routes: Routes
    admitted: Pass
    host: str
    body: bytes
    reply: Reply
    is_counted: bool
    is_its_turn: bool = False
    values: Sequence[bytes] = ()
    unconfirmed: int = 0

    def on_delivery(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self.fail(error.str())
            return
        self.unconfirmed -= 1
        if self.unconfirmed == 0:
            self.reply(self.routes.accepted(self.admitted.route, self.host, len(self.values)))

    def fail(self, problem: str) -> None:
        if self.unconfirmed > 0:
            self.unconfirmed = 0
            self.reply(self.routes.not_taken(problem))
