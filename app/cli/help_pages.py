"""The help of every command, from `help.toml`, and a parser that shows it."""

import argparse
import shutil
import sys
import textwrap
import tomllib
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from fleethealth.schemas.errors import shown


class Page(msgspec.Struct, forbid_unknown_fields=True):
    description: str
    examples: str
    summary: str = ""


class Manual(Page):
    groups: dict[str, list[str]] = {}
    commands: dict[str, Page] = {}

    def page_of(self, prog: str) -> Page:
        """`prog` is such as `fleethealth token issue`."""
        name = prog.partition(" ")[2]
        return self.commands[name] if name else self


@cache
def manual() -> Manual:
    return msgspec.convert(tomllib.loads(Path(__file__).with_name("help.toml").read_text("utf-8")), Manual)


def commands_of(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    """Those directly under it."""
    return next((each.choices for each in parser._actions if isinstance(each, argparse._SubParsersAction)), {})


class Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        page = manual().page_of(self.prog)
        body = self._overview() if page is manual() else super().format_help()
        return f"{body}\nexamples:\n{textwrap.indent(page.examples, '  ')}"

    def _overview(self) -> str:
        """argparse can list commands only as one long group."""
        width, pages = shutil.get_terminal_size().columns - 2, manual().commands
        parts = [self.format_usage().rstrip(), textwrap.fill(manual().description, width)]
        column = max(map(len, commands_of(self)))
        for title, names in manual().groups.items():
            parts.append("\n".join([f"{title}:", *(f"  {name:<{column}}  {pages[name].summary}" for name in names)]))
        parts.append(f"Run `{self.prog} COMMAND --help` for a command's flags and examples.\n")
        return "\n\n".join(parts)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would answer an unknown flag with the usage of `fleethealth` itself, and not of the command."""
        options, unknown = self.parse_known_args(args, namespace)
        if unknown:
            parser: argparse.ArgumentParser = self
            for word in sys.argv[1:] if args is None else args:
                parser = commands_of(parser).get(word, parser)
            near = get_close_matches(unknown[0][:100].partition("=")[0], list(parser._option_string_actions), 1, 0.75)
            parser.error(f"unrecognized arguments: {' '.join(unknown)}{f'; did you mean {near[0]}?' if near else ''}")
        return options

    def error(self, message: str) -> NoReturn:
        if commands_of(self) and message.startswith("the following arguments are required"):
            self.print_help(sys.stderr)
            self.exit(2, f"\n{self.prog}: error: name one of the commands above\n")
        super().error(message)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if isinstance(action, argparse._SubParsersAction) and value not in action.choices:
            guess = _guess(value, action.choices, self.prog)
            self.error(f"unknown command {shown(value)}; {guess}`{self.prog} --help` lists the commands")
        super()._check_value(action, value)


def _guess(word: str, known: Iterable[str], prog: str) -> str:
    near = get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0.65)
    return f"did you mean `{prog} {near[0]}`?\n" if near else ""
