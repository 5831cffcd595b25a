"""One kept-alive connection to the gateway or the API. No proxy is used."""

import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2
import orjson

from fleethealth.infra.http import web
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.settings import Settings

_HOLDS_BACK = {"http11.send_request_headers.started": True, "http11.send_request_body.complete": False}


class Answer(NamedTuple):
    status: int  # 0 if there was none
    text: str = ""
    retry_seconds: float = 0
    accepted_types: str = ""  # its Accept-Post header


class HttpClient:
    def __init__(self, settings: Settings, timeout_seconds: float) -> None:
        self.url, self._url = web.without_login(settings.url), web.parse_url(settings.url, "url")
        self._base = self._url.raw_path.partition(b"?")[0].rstrip(b"/")
        self._token_file, self._seconds = settings.token_file, timeout_seconds
        web.bearer(self._token_file)  # so that a bad file is named at the start
        self._tls = web.tls_context(settings.ca_file, verify=self._url.scheme == "https")
        self._http: httpx2.Client | None = None
        self._socket: socket.socket | None = None

    @property
    def is_open(self) -> bool:
        """Whether the next request may go over a connection that an earlier one left."""
        return self._http is not None

    def request(self, path: str, body: object = None, media_type: str = "application/json") -> Answer:
        """A POST if there is a body, which goes as JSON unless it is bytes. The path must be quoted."""
        method = "GET" if body is None else "POST"
        data = body if isinstance(body, bytes | None) else orjson.dumps(body)
        self._http = self._http or web.new_client(self._tls, self._seconds)
        # The path goes as it is: in a URL, a job named `..` would be resolved away.
        extensions = {"target": self._base + path.encode(), "trace": self._in_one_packet}
        try:
            headers = {"Content-Type": media_type} | web.bearer(self._token_file)
            response = self._http.request(method, self._url, content=data, headers=headers, extensions=extensions)
        except (httpx2.HTTPError, BadInput) as error:
            self.close()
            return Answer(0, self._with_advice(error))
        wait = response.headers.get("Retry-After", "")
        text = response.content.decode(errors="replace")
        retry_seconds = min(int(wait), 60) if wait.isdecimal() else 0
        return Answer(response.status_code, text, retry_seconds, response.headers.get("Accept-Post", ""))

    def _with_advice(self, error: Exception) -> str:
        text = str(error)
        if "CERTIFICATE_VERIFY" in text and "mismatch" in text:
            return f"{text}; put a name that the certificate lists in url"
        if "CERTIFICATE_VERIFY" in text:
            return f"{text}; if your own authority signed it, set ca_file"
        if self._url.scheme == "http" and isinstance(error, httpx2.RemoteProtocolError | httpx2.ReadError):
            return f"{text.rstrip('.')}; if the server uses TLS, begin url with https://"
        return text

    def _in_one_packet(self, event: str, details: Mapping[str, Any]) -> None:
        """httpx writes the head and the body apart, which would wake a gateway twice for each heartbeat."""
        if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            self._socket = details["return_value"].get_extra_info("socket")
        elif (is_held := _HOLDS_BACK.get(event)) is not None and sys.platform == "linux" and self._socket:
            with suppress(OSError):  # the request's own write says what is wrong
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, is_held)

    def close(self) -> None:
        """A later request opens a new connection."""
        if self._http is not None:
            self._http.close()
            self._http = None
