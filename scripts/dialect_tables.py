"""Writes the tables at the end of each migration page from the translator's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from burnish.compat.dialects import DIALECTS
from burnish.compat.table import Key


def markdown(tables: Mapping[str, Sequence[Key]]) -> str:
    """The tables of keys that end a dialect's page in the docs, each under its heading."""

    def row(key: Key) -> str:
        names = " ".join(f"`{name}`" for name in (key.short, key.name, key.also) if name)
        default = "" if key.default in (None, "") else " ".join(key.default) if key.kind is list else str(key.default)
        target = ", ".join(f"`{name}`" for name in key.becomes.split()) or (
            "Others refused" if key.refused else "No effect"
        )
        note = ". ".join(
            filter(None, [key.note[:1].upper() + key.note[1:], f"Only {', '.join(key.scopes)}" * bool(key.scopes)])
        )
        return f"| {names} | {default.lower() if key.kind is bool else default} | {target} | {note} |"

    header = ["| Key | Default | Becomes | Notes |", "|---|---|---|---|"]
    return "\n".join(
        f"### {title}\n\n" * bool(title) + "\n".join([*header, *map(row, table)]) + "\n"
        for title, table in tables.items()
    )


if __name__ == "__main__":
    for name, dialect in DIALECTS.items():
        page = Path(__file__).parents[1] / "docs" / f"from-{name}.md"
        page.write_text(page.read_text().partition("## Keys\n")[0] + "## Keys\n\n" + markdown(dialect.TABLES))
