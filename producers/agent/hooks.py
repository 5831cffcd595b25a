"""The operator's own commands: the self-test and the fast path. Neither goes through a shell."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson

from fleethealth.infra.programs import Ran, filled, run
from fleethealth.producers.agent.gpus import Finding

log = logging.getLogger(__name__)

_HOOK_SECONDS = 30
# These fail a healthy host that is merely set up in another way.
_SET_UP_ONLY = re.compile(r"persistence mode|graphics processes|environment variable|permission", re.IGNORECASE)


def self_test(argv: Sequence[str], seconds: float) -> list[Finding]:
    try:
        ran = run(argv, seconds)
    except OSError as error:
        return [Finding("notice", f"the self-test could not start: {error}")]
    if ran.status is None:
        return [Finding("degraded", f"the self-test did not end in {seconds:g} s")]
    failures = dcgm_failures(ran.output)
    if failures is None and ran.status:
        last_line = ran.last_line
        # Without a report, dcgmi has failed to run its tests, which says nothing about the GPUs.
        if os.path.basename(argv[0]) == "dcgmi":
            return [Finding("notice", f"the self-test gave no JSON report: {last_line}")]
        failures = [f"exit status {ran.status}: {last_line}"]
    return [Finding("degraded", f"the self-test failed: {'; '.join(failures)}")] if failures else []


def dcgm_failures(output: str) -> list[str] | None:
    """The failed tests of `dcgmi diag -j`, or None if this is not its report."""
    try:
        report = orjson.loads(output[output.index("{") : output.rindex("}") + 1])
        categories = (report.get("DCGM Diagnostic") or report["DCGM GPU Diagnostic"])["test_categories"]
        return list(
            dict.fromkeys(name for category in categories for test in category["tests"] for name in _failed(test))
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _failed(test: Mapping[str, Any]) -> Iterator[str]:
    for result in test["results"]:
        warnings = result.get("warnings") or [""]
        texts = [f"{test['name']} {warning}" for warning in (warnings if isinstance(warnings, list) else [warnings])]
        if result["status"].lower() == "fail" and not all(map(_SET_UP_ONLY.search, texts)):
            yield test["name"]


def mark_host(argv: Sequence[str], host: str, kind: str, detail: str) -> bool:
    """Runs the fast path. Each placeholder stays within its one argument, whatever the kernel wrote."""
    values = {
        "host": host,
        "kind": kind,
        "reason": re.sub(r"[\x00-\x1f\x7f]", " ", f"fleethealth: {kind}: {detail}")[:200],
    }
    try:
        ran = run(filled(argv, values), _HOOK_SECONDS)
    except OSError as error:
        ran = Ran(None, str(error))
    if ran.status != 0:
        log.error("the fast path failed, and will be tried again: %s", ran.output[-200:] or f"exit status {ran.status}")
    return ran.status == 0
