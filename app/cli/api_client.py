"""How the operator's verbs reach the API."""

import argparse
import getpass
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlencode

import orjson

from fleethealth.cli.options import Commands, Options, command, settings_from
from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.wording import printable

REASON_HELP = "why you are doing this; it is recorded in the history with your name"


def api_command(commands: Commands, name: str, run: Callable[[Options], int | None]) -> argparse.ArgumentParser:
    parser = command(commands, name, run, kafka=False)
    parser.add_argument("--url", help="the API's address (default: the `url` setting, or the API of `fleethealth up`)")
    parser.add_argument("--token-file", metavar="FILE", help="send the token in this file to the API")
    parser.add_argument("--json", action="store_true", help="print JSON, with one object on each line")
    return parser


def who_and_why(options: Options) -> dict[str, str]:
    if not options.reason.strip():
        raise BadInput("--reason: it is blank; say why, for whoever reads the history")
    try:
        actor = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        actor = "operator"
    return {"actor": actor, "reason": options.reason.encode(errors="replace").decode()}


class Api:
    def __init__(self, options: Options, timeout_seconds: float = 120) -> None:
        """It waits long, since old events may have to be read."""
        from fleethealth.infra.http.client import HttpClient

        self._client = HttpClient(settings_from(options), timeout_seconds)

    def get(self, path: str, **query: object) -> Any:
        given = {name: value for name, value in query.items() if value is not None}
        return self.call(f"{path}?{urlencode(given, errors='replace')}")

    def pages(self, path: str, key: str, **query: object) -> Iterator[list[Any]]:
        page = {"next": None}
        while (page := self.get(path, limit=1000, cursor=page["next"], **query))[key]:
            yield page[key]
            if page["next"] is None:
                return

    def text(self, path: str) -> str:
        return str(self.call(path, is_text=True))

    def call(self, path: str, body: object = None, *, is_text: bool = False) -> Any:
        answer, url = self._client.request(path, body), self._client.url
        if not answer.status and "CERTIFICATE_VERIFY" in answer.text:
            raise Unavailable(f"the certificate of {url} is not accepted: {answer.text}")
        if not answer.status:
            raise Unavailable(
                f"the API does not answer at {url} ({answer.text}); start `fleethealth up`, or give --url"
            )
        if is_text and answer.status == 200:
            return answer.text
        try:
            content = orjson.loads(answer.text)
            if answer.status == 200:
                return content
            message = printable(content["error"])
            if answer.status == 401:
                message += "; use --token-file"
            elif answer.status == 403 and "needs the role" in message:
                message += "; issue one with `fleethealth token issue --role ROLE NAME`, and use --token-file"
            elif answer.status == 404 and message.startswith("the routes are POST"):
                message = f"{url} is a gateway, which only takes reports; give the API's address with --url"
        except (ValueError, LookupError, TypeError):
            raise Unavailable(f"what answers at {url} is not fleethealth's API (status {answer.status})") from None
        raise (BadInput if answer.status in (404, 413, 422) else Unavailable)(message)
