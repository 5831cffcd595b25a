import shlex

import pytest

from fleethealth.cli.dispatch import build_parser, main
from fleethealth.cli.help_pages import commands_of, manual


def parsers_under(parser):
    return [parser, *(each for below in commands_of(parser).values() for each in parsers_under(below))]


ROOT = build_parser()
PARSERS = parsers_under(ROOT)


@pytest.fixture
def ending(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        return ended.value.code, *capsys.readouterr()

    return run


def test_every_command_has_a_page_and_is_in_one_group():
    assert sorted(name for names in manual().groups.values() for name in names) == sorted(commands_of(ROOT))
    assert {f"fleethealth {name}" for name in manual().commands} == {parser.prog for parser in PARSERS[1:]}


def test_the_overview_groups_the_commands_and_ends_with_examples(ending):
    status, out, _ = ending("--help")

    assert status == 0
    assert "\nBack up and recover:\n  backup " in out
    assert out.rpartition("\nexamples:\n")[2].splitlines()[-1].startswith("  fleethealth ")


@pytest.mark.parametrize("words", [(), ("token",), ("rollout",)])
def test_with_no_command_the_help_is_shown_as_an_error(ending, words):
    status, out, err = ending(*words)

    assert (status, out) == (2, "")
    assert err.startswith(ending(*words, "--help")[1])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("hots", "hosts"), ("burn_in", "burn-in"), ("DRAIN", "drain"), ("rollout rollback", "rollout roll-back")],
)
def test_a_mistyped_command_gets_the_nearest(ending, typed, meant):
    status, _, err = ending(*typed.split())

    assert status == 2
    assert f"did you mean `fleethealth {meant}`?" in err


def test_a_word_like_no_command_gets_no_guess(ending):
    status, _, err = ending("xyzzy")

    assert status == 2
    assert "unknown command 'xyzzy'; `fleethealth --help` lists the commands" in err


def test_every_flag_has_help():
    terse = [
        (each.prog, flag.dest)
        for each in PARSERS
        if not commands_of(each)
        for flag in each._actions
        if len((flag.help or "").split()) < 3
    ]
    assert terse == []


def test_every_command_shows_a_description_and_examples_that_parse():
    for parser in PARSERS:
        page, shown = manual().page_of(parser.prog), parser.format_help()
        examples = [line for line in page.examples.splitlines() if not line.startswith("#")]
        assert page.description.endswith("."), parser.prog
        assert "".join(page.description.split()) in "".join(shown.split()), parser.prog
        assert examples, parser.prog
        for example in examples:
            assert f"  {example}\n" in shown
            assert f"{example} ".startswith(f"{parser.prog} ")
            words = shlex.split(example.partition(" > ")[0])[1:]
            assert callable(ROOT.parse_args(words).run), example


def test_a_mistyped_flag_gets_its_own_commands_usage_and_the_nearest_flag(ending):
    status, _, err = ending("token", "issue", "gpu-1", "--inventroy=hosts.csv")

    assert status == 2
    assert err.startswith("usage: fleethealth token issue")
    assert "unrecognized arguments: --inventroy=hosts.csv; did you mean --inventory?" in err
