"""Sending heartbeats' values to a remote-write receiver, and what each of its answers means."""

import logging
import threading
from collections import Counter
from typing import Literal

import httpx2
from tenacity import Retrying, retry_if_result, sleep_using_event, stop_when_event_set, wait_exponential

from fleethealth.consumers.metrics.points import Points
from fleethealth.consumers.metrics.remote_write import Request, encode_request
from fleethealth.infra.http import web

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 5
_HEADERS = {
    "Content-Type": "application/x-protobuf",
    "Content-Encoding": "snappy",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
# A wrong address or login. No batch would fare better, so dropping this one would only lose it and hide the fault.
_MISDIRECTED = frozenset({*range(300, 400), 401, 403, 404, 405, 407, 415})

Outcome = Literal["written", "refused", "stopped"]
_Result = Literal["written", "refused", "too large", "later"]


class Database:
    def __init__(self, address: str, stop: threading.Event, counts: Counter[str]) -> None:
        url = web.parse_url(address, "monitoring.remote_write_url")
        # The login goes in a header, so that nothing that quotes the URL can show it.
        login = web.basic(url.username, url.password) if url.userinfo else ""
        self._url, self._headers = url.copy_with(userinfo=b""), _HEADERS | ({"Authorization": login} if login else {})
        self._secrets = (url.password, login.removeprefix("Basic "))
        self._http = web.new_client(web.tls_context("", verify=url.scheme == "https"), 30)
        self._stop, self._counts, self._counting = stop, counts, threading.Lock()
        self._until_answered = Retrying(
            retry=retry_if_result(lambda result: result == "later"),
            wait=wait_exponential(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS),
            stop=stop_when_event_set(stop),
            sleep=sleep_using_event(stop),
            retry_error_callback=lambda _: "later",
        )

    def write(self, points: Points, too_many_points: int | None = None) -> Outcome:
        """Returns once every point is written or refused for good, or the role is stopped."""
        if self._stop.is_set():
            return "stopped"
        request = encode_request(points)
        if not request.points:
            return "written"
        result = "too large" if request.points == too_many_points else self._until_answered(self._send, request)
        if result == "later":
            return "stopped"
        if result == "too large" and (half := len(points.times_ms) // 2):
            if (first := self.write(points.only(slice(half)), request.points)) == "stopped":
                return first
            second = self.write(points.only(slice(half, None)), request.points)
            return first if second == "written" else second
        with self._counting:
            self._counts["points" if result == "written" else "points refused"] += request.points
        return "written" if result == "written" else "refused"

    def _send(self, request: Request) -> _Result:
        try:
            with self._http.stream("POST", self._url, content=request.body, headers=self._headers) as response:
                said = web.short_line(web.read_at_most(response, 10_000), self._secrets)
        except httpx2.HTTPError as error:
            log.warning("the database does not answer: %s", web.short_line(str(error), self._secrets))
            return "later"
        if response.is_success:
            return "written"
        status = response.status_code
        advice = "; check the address and login in monitoring.remote_write_url" if status in _MISDIRECTED else ""
        log.warning("the database answered %d: %s%s", status, said, advice)
        if status in _MISDIRECTED or status in (408, 429) or not response.is_client_error:
            return "later"
        return "too large" if status == 413 else "refused"
