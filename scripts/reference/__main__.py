"""Writes docs/commands.md and docs/settings.md from the code: uv run python -m scripts.reference"""

from scripts.reference.pages import PAGES, up_to_date

for path in PAGES:
    path.write_text(up_to_date(path), "utf-8")
    print(f"Wrote docs/{path.name}")
