"""Takes the names of months and weekdays from Babel, which is too large to install on every host for them.

After changing LANGUAGES or Babel's version: uv run python -m tests.support.date_names
"""

import json
from importlib.resources import files
from pathlib import Path

from babel import Locale

FILE = Path(__file__).parents[2] / "producers/agent/kernel/date_names.toml"
# Where two languages use one word for different months and no weekday tells them apart, the earlier wins.
LANGUAGES = (
    "de fr es it pt ru nl pl tr sv cs uk fi da nb hu ro el sk bg hr sl sr sr_Latn ca et lv lt id he ar th hi de_AT"
)
_FORMS = [(context, width) for context in ("format", "stand-alone") for width in ("abbreviated", "wide")]


def _spellings(names, number):
    return sorted({names[context][width][number] for context, width in _FORMS})


def as_toml():
    licence = (files("babel") / "locale-data/LICENSE.unicode").read_text("utf-8")
    header = f"Written by tests/support/date_names.py from the Unicode CLDR, whose licence follows.\n\n{licence}"
    lines = [*(f"# {line}".rstrip() for line in header.splitlines()), ""]
    for language in LANGUAGES.split():
        locale = Locale.parse(language)
        months = [_spellings(locale.months, number) for number in range(1, 13)]
        weekdays = [name for number in range(7) for name in _spellings(locale.days, number)]
        lines += [f"[{language}]", f"months = {json.dumps(months, ensure_ascii=False)}"]
        lines += [f"weekdays = {json.dumps(weekdays, ensure_ascii=False)}", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    FILE.write_text(as_toml(), "utf-8")
