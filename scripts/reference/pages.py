"""The generated pages. Each keeps its introduction, and everything under its marker is replaced."""

from collections.abc import Callable, Iterable
from pathlib import Path

from scripts.reference import commands, settings

DOCS = Path(__file__).parents[2] / "docs"
MARKER = "<!-- The rest of this page is generated. Edit the code, and run `uv run python -m scripts.reference`. -->"
PAGES: dict[Path, Callable[[], Iterable[str]]] = {
    DOCS / "commands.md": commands.blocks,
    DOCS / "settings.md": settings.blocks,
}


def up_to_date(path: Path) -> str:
    introduction = path.read_text("utf-8").partition(MARKER)[0].rstrip()
    return "\n\n".join([introduction, MARKER, *PAGES[path]()]) + "\n"
