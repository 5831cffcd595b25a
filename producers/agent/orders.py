"""Takes orders from heartbeats' replies, and carries out each at most once.

An order is repeated in every reply until the controller has its result, so a lost result is simply sent again.
"""

import logging
import threading
from collections.abc import Callable

import msgspec

from fleethealth.producers.agent.order_steps import Progress, Result
from fleethealth.producers.agent.spool import Spool
from fleethealth.producers.agent.uplink import Connection
from fleethealth.schemas.measurements import Measurements
from fleethealth.schemas.reports import MAX_DETAIL_CHARS, HandedOrder
from fleethealth.schemas.settings import Settings

log = logging.getLogger(__name__)

_REMEMBERED = 50
_STOP_SECONDS = 5
_REFUSED_FOR_GOOD = (400, 413, 422)  # the result matters more than its measurements, so it then goes without them


class OrderLog(msgspec.Struct):
    epoch: int = 0
    results: dict[str, tuple[Progress, str]] = {}  # by attempt
    # Of the latest attempt only. They stand apart, so that an earlier release can still read `results`.
    measurements: dict[str, Measurements] = {}

    def result_of(self, attempt: str) -> Result | None:
        known = self.results.get(attempt)
        return Result(known[0], known[1], self.measurements.get(attempt, ())) if known else None


class _Reply(msgspec.Struct):
    order: HandedOrder | None = None


def answer(order: HandedOrder, order_log: OrderLog, boot_id: str, allowed: tuple[str, ...]) -> Result | None:
    """What to say of an order that is not running. None means that it may be carried out."""
    is_for_earlier_boot = order.boot_id not in (None, boot_id)
    if order.action == "reboot" and is_for_earlier_boot:
        return Result("done", "the host has booted since")
    known = order_log.result_of(order.attempt)
    if order.action == "drain":  # it only waits, so it needs no leave, and may be late or begun again
        return known if known and known.result == "done" else None
    if known:
        if known.result != "began" or order.action == "reboot":
            return known
        # A host that goes down under its test has failed it. A restart of the agent says nothing of the host.
        if is_for_earlier_boot:
            return Result("failed", "the host restarted during it")
        return Result("stalled", "the agent was restarted during it")
    refusals = (
        (order.action not in allowed, f"this host does not allow {order.action}"),
        (
            order.epoch < order_log.epoch,
            f"the order is of epoch {order.epoch}, and the agent has seen {order_log.epoch}",
        ),
        (order.seconds_left <= 0, "the order has expired"),
        (is_for_earlier_boot, "the order was meant for an earlier boot"),
    )
    return next((Result("stalled", why) for applies, why in refusals if applies), None)


def is_safe_to_forget(order: HandedOrder) -> bool:
    """A drain only waits, and a boot can end only once."""
    return order.action == "drain" or (order.action == "reboot" and order.boot_id is not None)


class Orders:
    def __init__(
        self,
        settings: Settings,
        host: str,
        boot_id: str,
        spool: Spool,
        carry_out: Callable[[HandedOrder, threading.Event], Result],
    ) -> None:
        self._allowed, self._boot_id, self._spool, self._carry_out = settings.agent.orders, boot_id, spool, carry_out
        self._connection, self._sending = Connection(settings, host), threading.Lock()
        self._order_log = spool.load("orders", OrderLog) or OrderLog()
        self._running: tuple[str, threading.Thread, threading.Event] | None = None
        self._is_stopping = False

    @property
    def is_busy(self) -> bool:
        return self._running is not None and self._running[1].is_alive()

    @property
    def is_resetting(self) -> bool:
        return self._running is not None and self.is_busy and self._running[1].name == "reset_gpu"

    def on_reply(self, text: str) -> None:
        try:
            order = msgspec.json.decode(text or "{}", type=_Reply).order
        except (msgspec.DecodeError, RecursionError) as error:
            log.warning("the reply to a heartbeat cannot be read: %s", error)
            return
        if self._is_stopping:
            return
        if self._running and self.is_busy:
            attempt, _, cancel = self._running
            if order is None or order.attempt != attempt:
                cancel.set()  # the host may be back in service
        elif order and (known := answer(order, self._order_log, self._boot_id, self._allowed)):
            threading.Thread(target=self._send, args=(order, known), daemon=True).start()
        elif order:
            cancel = threading.Event()
            thread = threading.Thread(target=self._run, args=(order, cancel), name=order.action, daemon=True)
            self._running = order.attempt, thread, cancel
            thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        if self._running:
            self._running[2].set()
            self._running[1].join(_STOP_SECONDS)

    def _run(self, order: HandedOrder, cancel: threading.Event) -> None:
        log.info("carrying out %r (%r)", order.action, order.attempt)
        self._remember(order, Result("began"))
        if not self._spool.is_durable and not is_safe_to_forget(order):
            why = "its state folder has failed; fix that, and restart the agent"
            result = Result("stalled", f"the agent could not remember the order, since {why}")
        else:
            self._send(order, Result("began"))
            try:
                result = self._carry_out(order, cancel)
            except Exception as error:
                log.exception("%s could not be carried out", order.action)
                result = Result("stalled", f"the agent could not carry it out: {error}")
        if not cancel.is_set():
            log.info("%r %s: %r", order.action, result.result, result.detail)
            self._remember(order, result)
            self._send(order, result)

    def _remember(self, order: HandedOrder, result: Result) -> None:
        known = self._order_log.results | {order.attempt: (result.result, result.detail)}
        results = list(known.items())[-_REMEMBERED:]
        measurements = {order.attempt: result.measurements} if result.measurements else {}
        self._order_log = OrderLog(max(self._order_log.epoch, order.epoch), dict(results), measurements)
        self._spool.store(state={"orders": self._order_log})

    def _send(self, order: HandedOrder, result: Result) -> None:
        body = {"attempt": order.attempt, "result": result.result, "detail": result.detail[:MAX_DETAIL_CHARS]}
        with self._sending:
            if result.measurements:
                whole = body | {"measurements": msgspec.to_builtins(result.measurements)}
                if self._connection.post("results", whole).status not in _REFUSED_FOR_GOOD:
                    return
            self._connection.post("results", body)
