"""Tables for a terminal."""

from __future__ import annotations

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )


def mebibytes(nbytes: float | None) -> str:
    return "-" if nbytes is None else f"{nbytes / 2**20:,.{2 if 0 < nbytes < 10 << 20 else 0}f}"
