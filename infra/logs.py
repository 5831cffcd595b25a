"""Logging for the roles."""

import json
import logging
import time

FOLD_SECONDS = 10
BEHIND_SECONDS = 30


class FoldRepeats(logging.Filter):
    """Lets each place that warns through once in a while. While a broker is away, clients warn many times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not logging.WARNING <= record.levelno < logging.CRITICAL:
            return True
        place = (record.pathname, record.lineno)
        shown_at, folded = self._places.get(place, (-FOLD_SECONDS, 0))
        if record.created - shown_at < FOLD_SECONDS:
            self._places[place] = (shown_at, folded + 1)
            return False
        self._places[place] = (record.created, 0)
        if folded:
            record.msg, record.args = f"{record.getMessage()} (and {folded} more like it)", None
        return True


def warn_if_behind(log: logging.Logger, what: str, log_time_ms: float) -> None:
    """By this machine's clock, which is good enough for a warning."""
    if log_time_ms and (seconds := time.time() - log_time_ms / 1000) > BEHIND_SECONDS:
        log.warning("%s is %.0f s behind", what, seconds)


class JsonLines(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {"ts": record.created, "level": record.levelname, "role": self._role, "pid": record.process}
        line |= {"logger": record.name, "message": record.getMessage()}
        return json.dumps(line | ({"trace": self.formatException(record.exc_info)} if record.exc_info else {}))


def configure_logging(role: str, style: str = "text") -> None:
    formatter = logging.Formatter(
        f"%(asctime)s.%(msecs)03dZ {role}[%(process)d] %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S"
    )
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines(role) if style == "json" else formatter)
    handler.addFilter(FoldRepeats())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("fleethealth").setLevel(logging.INFO)
