import re

import pytest

from fleethealth.infra.config import setting_paths
from scripts.reference import settings
from scripts.reference.pages import DOCS, PAGES, up_to_date


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_generated_page_is_up_to_date(path):
    assert path.read_text("utf-8") == up_to_date(path), "run `uv run python -m scripts.reference`"


def test_every_section_and_setting_is_described_in_whole_sentences():
    texts = {section.path: section.description for section in settings.sections()}
    texts |= {
        (*section.path, each.name): each.description for section in settings.sections() for each in section.settings
    }

    assert {keys for keys, _ in setting_paths()} <= texts.keys()
    assert [".".join(keys) for keys, text in texts.items() if not re.fullmatch(r"[A-Z`]\S*( \S+){3,}\.", text)] == []


def test_the_page_names_exactly_the_variables_that_are_read():
    shown = re.findall(r"Variable:\s+`FLEETHEALTH_(\w+)`", (DOCS / "settings.md").read_text("utf-8"))

    assert sorted(shown) == sorted("_".join(keys).upper() for keys, _ in setting_paths() if keys != ("version",))
