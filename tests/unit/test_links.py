"""The manual's links, and the pages that the source names, lead somewhere."""

import os
import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
SOURCES = ("app", "benchmarks", "consumers", "infra", "producers", "schemas", "scripts", "streams", ".ci")


@cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def anchors_of(page):
    """As GitHub makes them: no capitals or punctuation, dashes for spaces, and a number after a repeat."""
    tokens, seen, anchors = tokens_of(page), Counter(), set()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(each.content for each in heading.children if each.type in ("text", "code_inline"))
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return anchors


def leads_somewhere(link, page):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    if not target.exists():
        return False
    return not url.fragment or target.suffix != ".md" or unquote(url.fragment) in anchors_of(target)


def broken_links(page):
    inline = (each for token in tokens_of(page) for each in token.children or ())
    links = (each.attrs.get("href") or each.attrs.get("src") for each in inline)
    return [link for link in links if link and not leads_somewhere(link, page)]


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# A host's `[own]` *keys*, again\n## Twice\n## Twice\n```\n# Code\n```\n")
    good = ["b.md", "b.md#a-hosts-own-keys-again", "b.md#twice-1", "#here", "https://example.org/c.md"]
    bad = ["c.md", "b.md#code", "b.md#twice-2", "#twice"]
    rows = "".join(f"| [x]({link}) |\n" for link in good + bad)
    (tmp_path / "a.md").write_text(f"# Here\n\n| Link |\n|---|\n{rows}\n`[x](d.md)` ![x](e.png)\n")

    assert broken_links(tmp_path / "a.md") == [*bad, "e.png"]


def test_every_link_in_the_manual_leads_somewhere():
    assert ROOT / "README.md" in PAGES
    broken = [f"{page.relative_to(ROOT)}: {link}" for page in PAGES for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_every_page_that_the_source_names_exists():
    walked = (step for top in SOURCES for step in os.walk(ROOT / top))
    files = [Path(folder, name) for folder, _, names in walked if "__pycache__" not in folder for name in names]
    named = {
        (str(path.relative_to(ROOT)), link)
        for path in [*files, ROOT / "pyproject.toml"]
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text("utf-8", "replace"))
    }

    assert named
    assert sorted(each for each in named if not leads_somewhere(each[1], ROOT / "README.md")) == []
