"""Saved logs of any size, in constant memory."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePath

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind
from msgspec.structs import replace

from fleethealth.producers.agent.kernel.blocks import MAX_RECORD_BYTES, OnRead, read_chunks, whole_lines, whole_records
from fleethealth.producers.agent.kernel.context import Context
from fleethealth.producers.agent.kernel.copies import Copies
from fleethealth.producers.agent.kernel.events import KEYWORDS, Codes
from fleethealth.producers.agent.kernel.file_names import rotation
from fleethealth.producers.agent.kernel.incidents import HostLog, Sighted, settled
from fleethealth.producers.agent.kernel.lines import NAMELESS, Calendar, Line
from fleethealth.producers.agent.kernel.literals import lower_case_words
from fleethealth.producers.agent.kernel.records import Form, form_of
from fleethealth.schemas.settings import Agent

_BYTE_ARRAYS = (b'"MESSAGE":[', b'"MESSAGE": [', b'"MESSAGE" : [')  # how the journal writes odd text
_IN_EVERY_RECORD = (b"MESSAGE", b'"msg"')
_ABOVE_BYTES = 2048
_UNTIMED_GAP_SECONDS = 86_400  # longer than any burst

_Search = Callable[[bytes], list[tuple[int, int, int]]]  # gives each match's word, start and end


class SavedLogs:
    """Reads files one after another as one history, with the folding of each host kept apart."""

    def __init__(self, settings: Agent, calendar: Calendar) -> None:
        # From the header of the file last read, if it is a bug report.
        self.report_host: str | None = None
        self.report_ts: float | None = None
        self.gaps: list[str] = []  # what the file last read shows to be missing from it
        self._settings, self._calendar, self._codes = settings, calendar, Codes(settings)
        self._copies = Copies()
        self._log: tuple[PurePath, int] | None = None  # a log with its rotations, or one section of a bug report
        self._hosts: dict[str | None, HostLog] = {}
        self._untimed_at = 0.0

    def events(self, path: Path, host: str | None = None, on_read: OnRead = None) -> Iterator[tuple[int, Sighted]]:
        """Each with its line number. `host` is whose the lines are that name none. The path `-` is standard input."""
        for (number, log, lacks_zone), sighted in settled(self._sightings(path, on_read)):
            event = sighted.event
            if event.signal and self._copies.is_copy(event, event.host or host or str(path), log, lacks_zone):
                sighted = sighted._replace(event=replace(event, signal=None))  # later lines still fold into the first
            yield number, sighted

    def _sightings(self, path: Path, on_read: OnRead) -> Iterator[tuple[tuple[int, Hashable, bool], Sighted]]:
        self.report_host, self.report_ts, self.gaps = None, None, []
        chunks = read_chunks(path, on_read)
        head = next(chunks)
        context, form, series = Context(head, self._calendar), form_of(head), rotation(path)[0]
        if form and not context.is_bug_report:
            lines = self._records(chain([head], chunks), form)
        else:
            lines = self._lines(chain([head], chunks), context)
        for number, line in lines:
            if self._log != (series, context.section):
                self._log, self._hosts = (series, context.section), {}
            if line.host not in self._hosts:
                self._hosts[line.host] = HostLog(self._settings, self._codes)
            if sighted := self._hosts[line.host].read(line, self._time_of(line)):
                yield (number, self._log, line.lacks_zone), sighted
        self.report_host, self.report_ts, self.gaps = context.report_host, context.report_ts, context.gaps.notes()

    def _time_of(self, line: Line) -> float:
        """A line with no time may be days from its neighbours, so it is kept far from them all."""
        if (at := line.uptime if line.ts is None else line.ts) is not None:
            return at
        self._untimed_at += 0 if line.is_indented and not line.is_bare else _UNTIMED_GAP_SECONDS
        return self._untimed_at + 1e11

    def _lines(self, chunks: Iterable[bytes], context: Context) -> Iterator[tuple[int, Line]]:
        search, number, before = self._search(context.words, (b"\n",)), 1, b""
        for block in whole_lines(chunks):
            done = 0
            for _, found, _ in search(block):
                if found < done:
                    continue
                start, end = block.rfind(b"\n", 0, found) + 1, block.index(b"\n", found) + 1
                number += block.count(b"\n", done, start)
                context.pass_over(block, done, end)
                above = block[start - _ABOVE_BYTES : start] if start > _ABOVE_BYTES else before + block[:start]
                for line in context.read(number, block[start : min(end - 1, start + MAX_RECORD_BYTES)], above):
                    yield number, line
                number, done = number + 1, end
            number += block.count(b"\n", done)
            context.pass_over(block, done, len(block))
            before = (before + block[-_ABOVE_BYTES:])[-_ABOVE_BYTES:]

    def _records(self, chunks: Iterable[bytes], form: Form) -> Iterator[tuple[int, Line]]:
        search, number = self._search((), _IN_EVERY_RECORD), 0
        for block in whole_records(chunks, form.separator):
            end = counted_to = 0
            for _, found, _ in search(block):
                if found < end:
                    continue
                start, end = max(block.rfind(form.separator, 0, found), 0), block.find(form.separator, found)
                end = len(block) if end < 0 else end
                number, counted_to = number + block.count(form.counted, counted_to, found), found
                if line := form.read(block[start:end]):
                    yield number, line._replace(host=None) if line.host in NAMELESS else line
            number += block.count(form.counted, counted_to)

    def _search(self, words: tuple[bytes, ...], in_every_line: tuple[bytes, ...]) -> _Search:
        """Searching a whole block for all keywords at once is far quicker than going line by line."""
        if all(self._codes.keywords):
            return _search_for([*self._codes.keywords, *_BYTE_ARRAYS, *words])
        own = [word for pattern in self._codes.patterns.values() for word in lower_case_words(pattern)]
        keywords = [*KEYWORDS, *own] if all(own) else in_every_line
        search = _search_for([word.lower() for word in (*keywords, *_BYTE_ARRAYS, *words)])
        return lambda block: search(block.lower())


def _search_for(words: list[bytes]) -> _Search:
    return BytesAhoCorasick(words, MatchKind.LeftmostFirst, Implementation.DFA).find_matches_as_indexes
