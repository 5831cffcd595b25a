"""Delivery to the gateway. Signals are retried until it takes them; a heartbeat is sent once, as the next says more."""

import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import orjson
import tenacity

from fleethealth.infra.http.client import Answer, HttpClient
from fleethealth.producers.agent.checks.machine import Machine
from fleethealth.producers.agent.spool import Spool, Spooled
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.heartbeat_layout import MEDIA_TYPE, OFFER, encode_heartbeat
from fleethealth.schemas.heartbeats import heartbeat_from
from fleethealth.schemas.settings import Settings

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 8
_BATCH = 50
_LONGEST_BACKOFF_SECONDS = 15
_MAX_AGE_SECONDS = 5 * 366 * 86_400
# From 0.5 s, doubling. Half of each wait is random, so that a fleet does not come back all at once.
_BACKOFF = tenacity.wait_exponential(0.25, _LONGEST_BACKOFF_SECONDS / 2) + tenacity.wait_random_exponential(
    0.25, _LONGEST_BACKOFF_SECONDS / 2
)


class _NotTaken(Exception):
    def __init__(self, retry_seconds: float) -> None:
        self.retry_seconds = retry_seconds


def _wait_seconds(state: tenacity.RetryCallState) -> float:
    """The backoff, on top of what the gateway asked for."""
    error = state.outcome.exception() if state.outcome else None
    return _BACKOFF(state) + (error.retry_seconds if isinstance(error, _NotTaken) else 0)


class Connection:
    def __init__(self, settings: Settings, host: str) -> None:
        self._client, self._path = HttpClient(settings, _REQUEST_SECONDS), f"/v1/hosts/{quote(host, safe='')}"
        self._host, self._may_encode = host, False

    def post(self, route: str, body: object) -> Answer:
        return self._logged(route, self._request(route, body))

    def post_heartbeat(self, fields: dict[str, Any]) -> Answer:
        """It is encoded here once the gateway has said that it takes that. Until then it goes as JSON."""
        if self._may_encode and (encoded := self._encoded(fields)):
            answer = self._request("heartbeat", encoded, MEDIA_TYPE)
            # An older gateway may have taken its place, or stand behind the same load balancer.
            if answer.status not in (400, 415, 422):
                return self._logged("heartbeat", answer)
        answer = self.post("heartbeat", fields)
        self._may_encode = OFFER in answer.accepted_types.replace(" ", "").split(",")
        return answer

    def _encoded(self, fields: dict[str, Any]) -> bytes | None:
        """From its JSON, so that both forms say the same. What is wrong with it is for the gateway to say."""
        try:
            return encode_heartbeat(heartbeat_from(orjson.loads(orjson.dumps(fields)) | {"host": self._host}))
        except BadInput:
            return None

    def _request(self, route: str, body: object, media_type: str = "application/json") -> Answer:
        was_open = self._client.is_open
        answer = self._client.request(f"{self._path}/{route}", body, media_type)
        if answer.status == 0 and was_open:  # the gateway may have closed an idle connection
            answer = self._client.request(f"{self._path}/{route}", body, media_type)
        return answer

    def _logged(self, route: str, answer: Answer) -> Answer:
        if answer.status != 202:
            why = f"{answer.status or ''} {answer.text[:300]}".strip()
            if answer.status == 401:
                why += "; set token_file to a token that was issued with the gateway's key file"
            log.warning("%s did not take the %s: %s", self._client.url, route, why)
        return answer

    def close(self) -> None:
        self._client.close()


class Uplink:
    def __init__(
        self,
        settings: Settings,
        host: str,
        spool: Spool,
        machine: Machine,
        heartbeat: Callable[[], dict[str, Any]],
        on_reply: Callable[[str], None],
    ) -> None:
        self._interval_seconds = settings.agent.interval_seconds
        self._spool, self._machine, self._heartbeat = spool, machine, heartbeat
        self._on_reply = on_reply
        self._boot_id = machine.boot_id()
        self._for_signals, self._for_heartbeats = Connection(settings, host), Connection(settings, host)
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=job, daemon=True) for job in (self._send_signals, self._send_heartbeats)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def is_alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def stop(self) -> None:
        """Sends what it quickly can, and says goodbye. The rest stays in the spool."""
        self._stop.set()
        self._spool.has_signals.set()
        deadline = time.monotonic() + _REQUEST_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _send_heartbeats(self) -> None:
        while True:
            answer = self._for_heartbeats.post_heartbeat(self._heartbeat())
            if answer.status == 202:
                self._on_reply(answer.text)
            # Jitter keeps hosts that booted together from reporting in step.
            if self._stop.wait(self._interval_seconds * random.uniform(0.9, 1)):
                self._for_heartbeats.post_heartbeat(self._heartbeat() | {"goodbye": True})
                return

    def _send_signals(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_NotTaken),
            wait=_wait_seconds,
            stop=tenacity.stop_when_event_set(self._stop),
            sleep=tenacity.sleep_using_event(self._stop),
        )
        with suppress(tenacity.RetryError):  # the agent is stopping
            while True:
                self._spool.has_signals.clear()
                is_last_round = self._stop.is_set()
                if retrying(self._send_oldest):
                    continue
                if is_last_round:
                    return
                self._for_signals.close()
                self._spool.has_signals.wait()

    def _send_oldest(self, most: int = _BATCH) -> bool:
        """False if the spool is empty. Each attempt reads it afresh, so that a new hard fault goes first."""
        if not (batch := self._spool.oldest(most)):
            return False
        answer = self._for_signals.post("signals", [self._aged(each) for each in batch.values()])
        if answer.status in (413, 422) and len(batch) > 1:
            return self._send_oldest(len(batch) // 2)
        if answer.status == 422:  # it would be refused for ever, and hold up the rest
            log.error("this signal is given up: %s", next(iter(batch.values())).fields)
        elif answer.status != 202:
            raise _NotTaken(answer.retry_seconds)
        self._spool.remove(batch)
        return True

    def _aged(self, spooled: Spooled) -> dict[str, Any]:
        uptime = self._machine.uptime()
        age = uptime - spooled.uptime if spooled.boot_id == self._boot_id else max(time.time() - spooled.ts, uptime)
        return spooled.fields | {"age": min(max(round(age, 3), 0), _MAX_AGE_SECONDS)}
