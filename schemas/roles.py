"""What each running role says of itself, for `doctor` and for metrics. Nothing is decided by it."""

import hashlib

import msgspec

from fleethealth.schemas.settings import Settings

_SHARED_SETTINGS = ("mode", "clusters", "pools", "rules", "readings", "budget", "repair", "simulation", "scorecards")

# Two counts and not a flag, so that those of a gateway's workers add up.
KEY_FILE_LOST, KEY_FILE_REGAINED = "key file lost", "key file regained"


class RoleStatus(msgspec.Struct, frozen=True):
    role: str
    name: str
    ready: bool
    lag_seconds: float
    active: bool  # false for a standby
    partitions: tuple[int, ...]
    counts: dict[str, int]
    settings: dict[str, str]  # a digest of each section that all roles should share
    leaving: bool = False

    @property
    def has_old_keys(self) -> bool:
        return self.counts.get(KEY_FILE_LOST, 0) > self.counts.get(KEY_FILE_REGAINED, 0)


def digests(settings: Settings) -> dict[str, str]:
    tree = msgspec.to_builtins(msgspec.convert(msgspec.to_builtins(settings), Settings))  # so that 5 and 5.0 agree
    texts = {name: msgspec.json.encode(tree[name], order="sorted") for name in _SHARED_SETTINGS}
    return {name: hashlib.blake2b(text, digest_size=4).hexdigest() for name, text in texts.items()}
