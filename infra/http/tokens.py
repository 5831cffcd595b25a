"""Signed tokens, so that 100,000 hosts need no table: only the keys, and the few names whose tokens are revoked."""

import fcntl
import hashlib
import logging
import os
import re
import secrets
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import itsdangerous
import msgspec

from fleethealth.infra.text_files import read_secret
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.host_names import folded
from fleethealth.schemas.roles import KEY_FILE_LOST, KEY_FILE_REGAINED

log = logging.getLogger(__name__)

_TOKEN_FORMAT = "fh1"
_MAX_REMEMBERED = 300_000
# Base64 passes over stray characters, which would give one token endless spellings for a gateway to remember.
_SIGNATURE = re.compile(r"[\w-]{43}")

_KeyId = Annotated[str, msgspec.Meta(pattern=r"\A[!-\-/-~]+\Z")]  # ASCII with no dot or space, as it is part of a token


class Forged(Exception):
    """A token that is not good, and why."""


class Holder(NamedTuple):
    role: str
    name: str


class Keys(msgspec.Struct):
    version: Literal[1] = 1
    secrets: dict[_KeyId, Annotated[str, msgspec.Meta(min_length=32)]] = {}  # by id; the last one signs
    # By folded name. A token must be of the latest generation.
    revocations: dict[str, Annotated[int, msgspec.Meta(ge=0, le=10**9)]] = {}

    def rotate(self) -> str:
        key_id = secrets.token_hex(4)
        self.secrets[key_id] = secrets.token_urlsafe(32)
        return key_id

    def issue(self, holder: Holder) -> str:
        key_id = next(reversed(self.secrets), None) or self.rotate()
        claims = (holder.role, holder.name, self._generation(holder.name))
        signed = _signer(self.secrets[key_id]).sign(itsdangerous.base64_encode(msgspec.json.encode(claims)))
        return f"{_TOKEN_FORMAT}.{key_id}.{signed.decode()}"

    def revoke(self, name: str) -> None:
        self.revocations[folded(name)] = self.revocations.get(folded(name), 0) + 1

    def verify(self, token: bytes) -> Holder:
        try:
            token_format, key_id, signed = token.decode("ascii").split(".", 2)
            if token_format != _TOKEN_FORMAT or key_id not in self.secrets:
                raise Forged("the token's key is unknown, or has been dropped")
            if not _SIGNATURE.fullmatch(signed.rpartition(".")[2]):
                raise Forged("the token is not valid")
            claims = itsdangerous.base64_decode(_signer(self.secrets[key_id]).unsign(signed))
            role, name, generation = msgspec.json.decode(claims, type=tuple[str, str, int])
        except (ValueError, msgspec.DecodeError, itsdangerous.BadData):
            raise Forged("the token is not valid") from None
        if generation < self._generation(name):
            raise Forged("the token has been revoked")
        return Holder(role, name)

    def _generation(self, name: str) -> int:
        """The first release counted by the name in lower case."""
        return sum(self.revocations.get(key, 0) for key in {name.lower(), folded(name)})


def _signer(secret: str) -> itsdangerous.Signer:
    return itsdangerous.Signer(secret, salt=_TOKEN_FORMAT, key_derivation="hmac", digest_method=hashlib.sha256)


def read_keys(path: Path) -> Keys:
    try:
        return msgspec.json.decode(read_secret(path), type=Keys)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not a key file: {error}") from None


@contextmanager
def changing_keys(path: Path, *, create: bool = False) -> Iterator[Keys]:
    """One change at a time, and the file is replaced whole. A new file is readable by its owner alone."""
    try:
        with path.with_name(path.name + ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            keys = Keys() if create and not path.exists() else read_keys(path)
            before = msgspec.json.encode(keys)
            yield keys
            if (after := msgspec.json.encode(keys)) != before:
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    file.write(msgspec.json.format(after) + b"\n")
                    file.flush()
                    os.fsync(file.fileno())
                if path.exists():
                    _keep_readers(path.stat(), Path(file.name))
                os.replace(file.name, path)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _keep_readers(old: os.stat_result, new: Path) -> None:
    """A gateway that can no longer read the file goes on taking the tokens that were revoked."""
    with suppress(PermissionError):  # then the new file has another group, which must not read it
        os.chown(new, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
        new.chmod(0o600 | old.st_mode & 0o040)


class Verifier:
    """Follows the key file, and checks each token's signature once."""

    def __init__(self, path: Path, counts: Counter[str] | None = None) -> None:
        self._path, self._counts = path, Counter() if counts is None else counts
        self._stamp = self._current_stamp()
        self._keys = read_keys(path)
        self._holders: dict[bytes, Holder] = {}
        self._problem = ""

    def verify_header(self, authorisation: bytes) -> Holder:
        scheme, _, token = authorisation.partition(b" ")
        if scheme.lower() != b"bearer":
            raise Forged("a token is needed, as `Authorization: Bearer TOKEN`")
        token = token.strip()
        holder = self._holders.get(token)
        if holder is None:
            if len(self._holders) >= _MAX_REMEMBERED:
                self._holders.clear()
            holder = self._holders[token] = self._keys.verify(token)
        return holder

    def refresh(self) -> bool:
        """Whether there are new keys. A file that cannot be read is tried again, or its revocations would be lost."""
        if (stamp := self._current_stamp()) == self._stamp and not self._problem:
            return False
        try:
            self._keys, self._holders = read_keys(self._path), {}
        except BadInput as error:
            if str(error) != self._problem:
                log.error("%s; the keys from before stay in use", error)
            if not self._problem:
                self._counts[KEY_FILE_LOST] += 1
            self._problem = str(error)
            return False
        if self._problem:
            self._counts[KEY_FILE_REGAINED] += 1
        self._stamp, self._problem = stamp, ""
        return True

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns
