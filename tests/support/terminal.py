"""The command, run in this process with a real pseudo-terminal, and with progress bars that appear at once."""

import io
import os
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from fleethealth.cli.dispatch import main
from fleethealth.infra import progress
from support.in_process import Done

_END = b"\x04"  # closing would not do, since multiprocessing leaves a child that holds the terminal open


def bars_at_once():
    return mock.patch.multiple(progress, DELAY_SECONDS=0, REDRAW_SECONDS=0)


def run_on_terminal(*arguments, size=(24, 100), with_stdout=False):
    """`err` is all that the terminal was sent."""
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, size)
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with open(master, "rb", 0) as screen, open(slave, "w", encoding="utf-8") as err, ThreadPoolExecutor(1) as pool:
        sent = pool.submit(_read_all, screen)
        try:
            with (
                open(os.dup(slave), "w", encoding="utf-8") as shared,
                redirect_stderr(err),
                redirect_stdout(shared if with_stdout else out),
                bars_at_once(),
            ):
                status = main([str(argument) for argument in arguments])
        finally:
            print(end=_END.decode(), file=err, flush=True)
    return Done(status, out.buffer.getvalue().decode(), sent.result())


def _read_all(screen):
    sent = b""
    while not sent.endswith(_END):
        sent += screen.read(1 << 16)
    return sent.removesuffix(_END).decode()


def left_on_screen(sent):
    """The lines that remain once carriage returns have done their work."""
    lines = []
    for written in sent.split("\n"):
        line = ""
        for part in written.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return list(filter(None, lines))
