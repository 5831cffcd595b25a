"""The words by which a log is searched before a pattern is tried."""

import re

import pytest

from fleethealth.producers.agent.kernel.literals import telling_words


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"^psu\d: input lost$", [": input lost"]),
        (r"overheats?", ["overheat"]),
        (r"(fan stopped|\d rpm)!", ["fan stopped", " rpm"]),
        (r"(optional words)?abc", ["abc"]),
        (r'said "stop now"', ["stop now"]),
        (r"(?i:longer words)abc", ["abc"]),
        (r"fan|\d+", [""]),
        (r"(?i)fan", [""]),
    ],
)
def test_the_words_that_a_pattern_cannot_match_without(pattern, words):
    assert telling_words(re.compile(pattern)) == [word.encode() for word in words]
