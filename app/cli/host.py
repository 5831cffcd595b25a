"""Commands for a GPU host and its logs."""

import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fleethealth.cli.failures import stoppable
from fleethealth.cli.options import Commands, Options, command, print_json, print_note, settings_from
from fleethealth.infra import progress
from fleethealth.infra.stopping import ROLE_STOP_SECONDS
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.kinds import HARD
from fleethealth.schemas.wording import counted, printable

if TYPE_CHECKING:
    from fleethealth.producers.agent.findings import Look
    from fleethealth.schemas.settings import Agent


def register(commands: Commands) -> None:
    run_agent = stoppable(_agent, ROLE_STOP_SECONDS)
    parser = command(commands, "agent", run_agent, kafka=False)
    parser.add_argument(
        "--url", help="the gateway's address (default: the `url` setting, or the gateway of `fleethealth up`)"
    )
    parser.add_argument(
        "--host", dest="agent.host", metavar="NAME", help="report under this name (default: this machine's name)"
    )
    parser.add_argument("--token-file", metavar="FILE", help="send the token in this file to the gateway")
    parser.add_argument(
        "--state-dir",
        dest="agent.state_dir",
        metavar="DIR",
        help="keep unsent signals and other state in this folder (default: /var/lib/fleethealth)",
    )
    parser.add_argument(
        "--kernel-log",
        dest="agent.kernel_log",
        metavar="FILE",
        help="read the kernel's messages from this file (default: /dev/kmsg)",
    )

    parser = command(commands, "check", _check, kafka=False)
    parser.add_argument(
        "files",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="saved logs or reports to check instead of this host, or folders of them",
    )
    parser.add_argument(
        "--nvidia-smi",
        type=Path,
        metavar="FILE",
        help="check this saved output of `nvidia-smi -q` instead of this host",
    )
    parser.add_argument(
        "--hard-only",
        action="store_true",
        help="exit with 1 only for a hard fault, and not for one that needs a second sign to confirm it",
    )
    parser.add_argument("--mark", action="store_true", help="on a hard fault, also run the `agent.fast_path` command")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")

    parser = command(commands, "parse", _parse, kafka=False)
    parser.add_argument(
        "files",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="kernel logs, NVIDIA bug reports or folders of them; - is standard input",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with one event on each line")


def _agent(options: Options, stop: threading.Event) -> None:
    from fleethealth.infra.logs import configure_logging
    from fleethealth.producers.agent.agent import HostAgent, keep_temporary_files_in_memory

    settings = settings_from(options)
    configure_logging("agent", settings.monitoring.logs)
    keep_temporary_files_in_memory()
    HostAgent(settings).run(stop)


def _check(options: Options) -> int:
    from fleethealth.infra.text_files import read_text
    from fleethealth.producers.agent.checks.hooks import mark_host
    from fleethealth.producers.agent.checks.once import check_host, check_saved
    from fleethealth.producers.agent.vendors.smi import MAX_XML_BYTES, parse_nvidia_smi

    settings = settings_from(options).agent
    if options.mark and (options.nvidia_smi or options.files or not settings.fast_path):
        raise BadInput("--mark needs `agent.fast_path`, and a look at this host rather than at a file")
    if options.files:
        return _check_files(options, settings)
    if options.nvidia_smi is None:
        look = check_host(settings)
    else:
        text = read_text(options.nvidia_smi, MAX_XML_BYTES)
        try:
            look = check_saved(parse_nvidia_smi(text), settings)
        except BadInput as error:
            raise BadInput(f"{options.nvidia_smi}: {error}") from None
    if options.mark and (hard := next((finding for finding in look.findings if finding.kind in HARD), None)):
        mark_host(settings.fast_path, settings.host or socket.gethostname(), hard.kind, hard.detail)
    return _present(options, [({}, look)], [])


def _check_files(options: Options, settings: "Agent") -> int:
    from fleethealth.inputs.saved_checks import check_files
    from fleethealth.producers.agent.kernel.lines import Calendar

    paths = [*options.files, *filter(None, [options.nvidia_smi])]
    looks, unobserved = check_files(paths, settings, Calendar(time.time()))
    places = [({"host": printable(host), "file": printable(str(path))}, look) for host, path, look in looks]
    return _present(options, places, unobserved)


def _present(options: Options, looks: "Sequence[tuple[Mapping[str, str], Look]]", more_unobserved: list[str]) -> int:
    """Each look comes with the host and the file that it is of, unless it is of this host."""
    findings = [(place, finding) for place, look in looks for finding in look.findings]
    findings.sort(key=lambda pair: (pair[1].kind not in HARD, pair[1].kind == "notice"))
    faults = [finding for _, finding in findings if finding.kind != "notice"]
    gpus = [msgspec.to_builtins(gpu) | place for place, look in looks for gpu in look.gpus]
    of_looks = (what for _, look in looks for what in look.unobserved)
    unobserved = [printable(what) for what in dict.fromkeys([*of_looks, *more_unobserved])]
    if options.json:
        signals = [finding.as_signal() | dict(place) for place, finding in findings]
        print_json({"gpus": gpus, "signals": signals, "unobserved": unobserved})
    else:
        # The first line stands alone, as the reason that a scheduler or node-problem-detector keeps.
        if not faults:
            print(f"No fault found; {counted(len(gpus), 'GPU')} seen")
        for place, finding in findings:
            where = f"{place['file']}: {place['host']}" if place else "fleethealth"
            print(
                printable(f"{where}: {finding.kind}{f' on GPU {finding.gpu}' if finding.gpu else ''}: {finding.detail}")
            )
        for what in unobserved:
            print(f"Not observed: {what}")
    return int(any(finding.kind in HARD or not options.hard_only for finding in faults))


@progress.showing()
def _parse(options: Options) -> None:
    from fleethealth.inputs.saved_files import LOGS, events_in, saved_files
    from fleethealth.producers.agent.kernel.lines import Calendar
    from fleethealth.producers.agent.kernel.saved import SavedLogs

    settings = settings_from(options).agent
    logs, files = SavedLogs(settings, Calendar(time.time())), saved_files(options.files, settings, print_note)
    if not any(file.content in (*LOGS, "pipe") or (file.content == "scrap" and file.is_given) for file in files):
        raise BadInput("\n".join(printable(file.complaint) for file in files) or "found no files to parse")
    events = signals = 0
    is_watched = sys.stdout.isatty()
    with progress.reading((file.path for file in files if file.content in (*LOGS, "pipe")), "Reading logs") as on_read:
        for file in files:
            if file.content not in (*LOGS, "pipe"):
                print_note(file.complaint)
                continue
            for number, (event, *_) in events_in(file, logs, print_note, on_read):
                events, signals = events + 1, signals + (event.signal is not None)
                event.host = event.host or (None if file.is_given else printable(file.host))
                progress.make_room()
                if options.json:
                    print_json(msgspec.to_builtins(event) | {"file": printable(str(file.path)), "line": number})
                else:
                    place = f"{file.path}:{number}" + (f" {event.host}" if event.host else "")
                    print(printable(f"{place}  {event.signal or '-':<12}  {event.text[:160]}"))
                if is_watched:  # or the bar could be drawn over half a line
                    sys.stdout.flush()
    if not options.json:
        print(f"{counted(events, 'event')}, which {'gives' if events == 1 else 'give'} {counted(signals, 'signal')}")
