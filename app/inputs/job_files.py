"""Finds the evidence about a job among files and folders, and tells what each file is by its content."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from fleethealth.infra import progress
from fleethealth.infra.text_files import read_text
from fleethealth.inputs.dump_files import is_pickle, looks_like_a_dump, read_dumps, unpacked_bytes
from fleethealth.inputs.saved_files import walk
from fleethealth.inputs.step_times import looks_like_step_times, read_step_times
from fleethealth.producers.agent.kernel.blocks import read_chunks, whole_lines
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.ras import RasAnswer, looks_like_ras, ras_answers
from fleethealth.schemas.standings import MOST_RANKS
from fleethealth.streams.diagnosis.combined import Evidence
from fleethealth.streams.diagnosis.output.reading import JobOutput
from fleethealth.streams.diagnosis.runs import Run, Saved, latest_run
from fleethealth.streams.diagnosis.steps import StepTimes

Content = Literal["json_dump", "pickle_dump", "ras", "steps", "output", "empty", "other"]
Note = Callable[[str], None]


_START_BYTES = 1 << 15
_LAST_NUMBER = re.compile(r"[0-9]+(?=[^0-9]*$)")
_PROGRAMS = (".py", ".sh", ".sbatch", ".slurm", ".md", ".html", ".ipynb", ".cpp", ".cu", ".yaml", ".yml", ".toml")


def read_evidence(paths: Iterable[Path], note: Note) -> Evidence:
    """What cannot be read in a folder is noted and left out. A file that is given by name must be readable."""
    contents, given = _survey(paths, note)
    dumps = _dumps_among(contents)
    unread = {*dumps, *(path for path in contents if path not in given and path.suffix in _PROGRAMS)}
    texts = {path: content for path, content in contents.items() if path not in unread}
    output, answers, times = JobOutput(), list[RasAnswer](), StepTimes({}, {}, {})
    has_read = bool(dumps)
    with progress.reading(texts, "Reading the job's output") as on_read:
        for path, content in texts.items():
            with _noting(path, given, note):
                if content == "other":
                    raise BadInput(f"{path} is not a job's output, a dump, an answer of RAS or step times")
                if content == "steps":
                    read_step_times(path, times, note)
                else:
                    output.read(whole_lines(read_chunks(path, on_read)), str(path))
                if content == "ras":  # which may stand within a job's output
                    answers += _ras_in(path)
                has_read = True
    if not has_read:
        raise BadInput("found nothing to read")
    if all(each.taken_seconds is not None for each in answers):
        answers.sort(key=lambda each: each.taken_seconds or 0)
    run = _run(dumps, contents, note) if dumps else None
    return Evidence(output, run, answers, times if times.seconds else None)


@contextmanager
def _noting(path: Path, given: set[Path], note: Note) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        if path in given:
            raise
        note(str(error))


def _survey(paths: Iterable[Path], note: Note) -> tuple[dict[Path, Content], set[Path]]:
    found: dict[str, Path] = {}
    given = set()
    for each in paths:
        if not each.is_dir():
            given.add(each)
            if str(each) != "-" and not each.exists():
                raise BadInput(f"cannot read {each}: no such file or folder")
        for path in sorted(walk(each, note), key=_in_counting_order) if each.is_dir() else [each]:
            found.setdefault(os.path.realpath(path), path)
    return {path: _content(path) for path in progress.counted(found.values(), "Finding evidence", "files")}, given


def _in_counting_order(path: Path) -> str:
    return re.sub(r"\d+", lambda found: found[0].zfill(20), str(path))


def _content(path: Path) -> Content:
    if str(path) == "-" or not path.is_file():  # a pipe can be read only once
        return "output"
    try:
        if looks_like_a_dump(start := unpacked_bytes(path, _START_BYTES)):
            return "pickle_dump" if is_pickle(start) else "json_dump"
        with closing(read_chunks(path)) as chunks:
            text = next(chunks)[:_START_BYTES].decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    except BadInput:
        return "output"  # reading it will say what is wrong
    if not text.strip():
        return "empty"
    # A log that several hosts wrote over NFS may have runs of zeros.
    if is_pickle(start) or len(re.findall(r"[\x01-\x06\x0e-\x1a]", text)) > len(text) / 100:
        return "other"
    is_steps = path.suffix.lower() in (".csv", ".tsv") or looks_like_step_times(text)
    return "ras" if looks_like_ras(text) else "steps" if is_steps else "output"


def _ras_in(path: Path) -> list[RasAnswer]:
    text = read_text(path)
    try:
        return ras_answers(text)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _series(path: Path) -> str:
    return str(path.parent / _LAST_NUMBER.sub("*", path.name))


def _dumps_among(contents: dict[Path, Content]) -> list[Path]:
    """With those that are named like them, since a dump that was cut short may show nothing of what it is."""
    series = {_series(path) for path, content in contents.items() if content in ("json_dump", "pickle_dump")}
    return [path for path in contents if _series(path) in series]


def _run(paths: list[Path], contents: dict[Path, Content], note: Note) -> Run | None:
    files = []
    for path in paths:
        number = _LAST_NUMBER.search(path.name)
        if len(paths) == 1 and not number:
            files.append((path, 0))
        elif number and int(number[0]) < MOST_RANKS:
            files.append((path, int(number[0])))
        else:
            note(f"{path} is left out, since its name does not end with its rank")
    if not files:
        raise BadInput("the last number in each dump's name must be its rank")
    saved = []
    results = read_dumps(files, has_pickles=any(contents[path] != "json_dump" for path, _ in files))
    for result, (path, rank) in zip(
        progress.counted(results, "Reading dumps", "dumps", len(files)), files, strict=True
    ):
        if isinstance(result, str):
            note(f"cannot read the dump {path}: {result}")
        saved.append(Saved(rank, _series(path), _saved_seconds(path), None if isinstance(result, str) else result))
    if not any(each.dated for each in saved) and len(paths) == len(contents):
        raise BadInput("none of the dumps can be read")
    return latest_run(saved)


def _saved_seconds(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0
