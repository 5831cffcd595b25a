"""`fleethealth token`: issuing and revoking agents' tokens, and rotating the keys that sign them."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from fleethealth.cli.options import Commands, Options, command, print_json, settings_from, verbs_of
from fleethealth.schemas.errors import BadInput, suggestion
from fleethealth.schemas.fields import checked
from fleethealth.schemas.reports import Signal


def register(commands: Commands) -> None:
    verbs = verbs_of(commands, "token")
    issue = command(verbs, "issue", _issue, kafka=False)
    issue.add_argument(
        "hosts",
        nargs="*",
        metavar="HOST",
        help="the name of a host, or of a person or program for a role other than `agent`",
    )
    issue.add_argument(
        "--inventory", type=Path, metavar="FILE", help="issue a token for every host of this inventory file"
    )
    issue.add_argument(
        "--role",
        choices=("agent", "reader", "scheduler", "operator"),
        default="agent",
        help="an `agent` (the default) may report for its host, a `reader` may read, a `scheduler` may also assign "
        "jobs, and an `operator` may also give commands",
    )
    issue.add_argument("--json", action="store_true", help="print JSON, with one token on each line")
    revoke = command(verbs, "revoke", _revoke, kafka=False)
    revoke.add_argument("hosts", nargs="+", metavar="HOST", help="the name of a host or a person")
    rotate = command(verbs, "rotate", _rotate, kafka=False)
    drop = command(verbs, "drop-key", _drop_key, kafka=False)
    drop.add_argument("key_id", metavar="ID", help="the id of the key, as `fleethealth token rotate` prints it")
    for parser in (issue, revoke, rotate, drop):
        parser.add_argument(
            "--key-file",
            dest="http.key_file",
            metavar="FILE",
            help="the file of signing keys (default: the `http.key_file` setting)",
        )


def _key_file(options: Options) -> Path:
    if not (name := settings_from(options).http.key_file):
        raise BadInput("name the key file with --key-file, or set http.key_file")
    return Path(name)


def _issue(options: Options) -> None:
    from fleethealth.infra.http.tokens import Holder, changing_keys
    from fleethealth.inputs.files import read_inventory

    hosts = [checked({"host": name, "kind": "notice"}, Signal).host for name in options.hosts]
    hosts += [listed.host for listed in read_inventory(options.inventory)] if options.inventory else []
    if not hosts:
        raise BadInput("name some hosts, or give an --inventory")
    with changing_keys(key_file := _key_file(options), create=True) as keys:
        is_new = not keys.secrets
        tokens = {host: keys.issue(Holder(options.role, host)) for host in hosts}
    for host, token in tokens.items():
        if options.json:
            print_json({"host": host, "token": token})
        else:
            print(token if len(options.hosts) == len(hosts) == 1 else f"{host}\t{token}")
    if is_new:  # or a mistyped path would quietly give tokens that no gateway takes
        print(f"Made a new key in {key_file}. Only servers that have this file take the token", file=sys.stderr)
    if _is_output_public():
        print("Warning: every user can read the file that this token went to; `chmod 600` it", file=sys.stderr)


def _is_output_public() -> bool:
    with suppress(OSError):
        mode = os.fstat(sys.stdout.fileno()).st_mode
        return stat.S_ISREG(mode) and bool(mode & stat.S_IROTH)
    return False


def _revoke(options: Options) -> None:
    from fleethealth.infra.http.tokens import changing_keys

    with changing_keys(_key_file(options)) as keys:
        for host in options.hosts:
            keys.revoke(host)
    print("Revoked, for each gateway as soon as it has this key file. `token issue` gives these hosts new tokens")


def _rotate(options: Options) -> None:
    from fleethealth.infra.http.tokens import changing_keys

    with changing_keys(_key_file(options)) as keys:
        older, key_id = list(keys.secrets), keys.rotate()
    print(f"Key {key_id} signs from now on")
    print(f"Once every host has a new token, drop the older keys: {' '.join(older)}", file=sys.stderr)


def _drop_key(options: Options) -> None:
    from fleethealth.infra.http.tokens import changing_keys

    with changing_keys(_key_file(options)) as keys:
        if options.key_id not in keys.secrets:
            raise BadInput(f"there is no key {options.key_id!r}; {suggestion(options.key_id, keys.secrets)}")
        if options.key_id == next(reversed(keys.secrets)):
            raise BadInput("that key signs new tokens; `token rotate` first")
        del keys.secrets[options.key_id]
    print(f"Key {options.key_id} is dropped")
