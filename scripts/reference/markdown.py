"""Text from the code, as Markdown."""

import re
import textwrap


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    """Wrapped, with each page that it names made a link. Code is never split across lines, so that it can be found."""
    linked = re.sub(r"(?<![\w/])(?:docs/)?([a-z-]+\.md)\b", r"[\1](\1)", " ".join(text.split()))
    joined = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), linked)
    lines = textwrap.fill(
        joined, 120, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
    return lines.replace("\0", " ")


def item(text: str) -> str:
    return paragraph(text, "- ", "  ")


def either(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
