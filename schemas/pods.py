"""The job that a pod belongs to, which an agent and the controller must name alike."""

import re

_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"  # the alphabet of the suffixes that Kubernetes generates
_SUFFIX = re.compile(
    rf"(-(worker|master|launcher|chief|ps|head))?(-\d+){{0,2}}(-{_RANDOM}{{8,10}})?(-{_RANDOM}{{5}})?$"
)


def job_of_pod(namespace: str, pod: str) -> str:
    return f"{namespace}/{_SUFFIX.sub('', pod, count=1) or pod}"
