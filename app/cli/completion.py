"""`fleethealth completion`: a script for a shell's tab key, made from the parser itself."""

import argparse
from functools import partial

from fleethealth.cli.help_pages import commands_of, manual
from fleethealth.cli.options import Commands, Options, bare_command

# An argument takes a path if its help shows it as one of these.
_PATH_KINDS = {"FILE": "file", "FILE_OR_RANGE": "file", "PATH": "file", "DIR": "directory"}


def register(commands: Commands, root: argparse.ArgumentParser) -> None:
    parser = bare_command(commands, "completion")
    parser.set_defaults(run=partial(_completion, root))
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell that will read the script")


def _completion(root: argparse.ArgumentParser, options: Options) -> None:
    import shtab

    parsers = [root]
    for parser in parsers:
        parsers += commands_of(parser).values()
        parser.description = manual().page_of(parser.prog).summary  # which a shell shows beside the name
        for action in parser._actions:
            if kind := _PATH_KINDS.get(str(action.metavar)):
                vars(action)["complete"] = shtab.CHOICE_FUNCTIONS[kind]
    print(shtab.complete(root, options.shell))
