"""The reference of commands, from the parser and its help."""

import argparse
from collections.abc import Iterator

from fleethealth.cli.dispatch import build_parser
from fleethealth.cli.help_pages import commands_of, manual
from scripts.reference.markdown import either, item, paragraph


def _argument(action: argparse.Action) -> str:
    """Not with argparse's own formatter, whose output differs between versions of Python."""
    name = str(action.metavar or action.dest.upper())
    value = {0: "", "?": f"[{name}]", "*": f"[{name} ...]", "+": f"{name} ..."}.get(action.nargs, name)
    text = (action.help or "") % vars(action)
    notes = ["It is required."] if action.required and action.option_strings else []
    notes += [f"It takes {either([f'`{each}`' for each in action.choices])}."] if action.choices else []
    return item(" ".join([f"`{' '.join([*action.option_strings, value]).strip()}`: {text}.", *notes]))


def _exclusions(parser: argparse.ArgumentParser) -> Iterator[str]:
    for group in parser._mutually_exclusive_groups:
        names = [f"`{(each.option_strings or [each.metavar])[0]}`" for each in group._group_actions]
        yield paragraph(f"Give {'exactly' if group.required else 'at most'} one of {either(names)}.")


def _command(parser: argparse.ArgumentParser, heading: str) -> Iterator[str]:
    page = manual().page_of(parser.prog)
    yield f"{heading} {parser.prog}"
    yield paragraph(page.description)
    yield f"```sh\n{page.examples}```"
    if verbs := commands_of(parser):
        for each in verbs.values():
            yield from _command(each, heading + "#")
        return
    actions = [each for each in parser._actions if each.dest != "help"]
    # Positionals come first, and the flags that many commands share come last.
    shared = {"config", "bootstrap", "url", "token_file"}
    actions.sort(key=lambda each: (bool(each.option_strings), each.dest in shared))
    yield "\n".join(map(_argument, actions))
    yield from _exclusions(parser)


def blocks() -> Iterator[str]:
    parsers, groups = commands_of(build_parser()), manual().groups
    yield "## The commands by task"
    for title, names in groups.items():
        yield f"**{title}**"
        yield "\n".join(f"- [`{name}`](#fleethealth-{name}): {manual().commands[name].summary}" for name in names)
    for title, names in groups.items():
        yield f"# {title}"
        for name in names:
            yield from _command(parsers[name], "##")
