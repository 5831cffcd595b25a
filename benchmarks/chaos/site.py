"""The world that the controller acts on: webhooks that note every call, and a sink for the metrics role."""

import json
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.chaos.records import Call, Journal

_WORK_SECONDS = {"drain": 0.3, "reset_gpu": 0.7, "reboot": 0.3, "burn_in": 1}  # so that faults land within actions
_BOOT_SECONDS = 2


class Site(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int, failed_burn_ins: dict[str, int], journal: Journal) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{port}"
        self.boots: Counter[str] = Counter()
        self.just_booted: list[str] = []
        self.metrics_writes = 0
        self._journal, self._lock = journal, threading.Lock()
        self._failures_left = dict(failed_burn_ins)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def carry_out(self, order_id: str, action: str, host: str) -> bool:
        """Whether it worked. A repeated id is not recognised, so nothing here hides an action that comes twice."""
        with self._lock:
            self._journal.calls.append(Call(round(time.time() * 1000), order_id, action, host))
            fails = action == "burn_in" and self._failures_left.get(host, 0) > 0
            if fails:
                self._failures_left[host] -= 1
        if action == "reboot":
            threading.Timer(_BOOT_SECONDS, self._boot, [host]).start()
        time.sleep(_WORK_SECONDS.get(action, 0))
        return not fails

    def _boot(self, host: str) -> None:
        self.boots[host] += 1
        self.just_booted.append(host)


class _Handler(BaseHTTPRequestHandler):
    server: Site

    def handle(self) -> None:
        with suppress(ConnectionError):  # its caller was killed
            super().handle()

    def do_POST(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if not size or len(body := self.rfile.read(size)) < size:
            return
        if self.path == "/metrics":
            self.server.metrics_writes += 1
            worked = True
        else:
            fields = json.loads(body)
            worked = self.server.carry_out(fields["id"], fields["action"], fields["host"])
        self.send_response(200 if worked else 422)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        """The journal is the log."""
