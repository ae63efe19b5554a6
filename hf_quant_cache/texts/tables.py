"""Plain-text tables for a terminal."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str = "") -> str:
    """`align` has a `<` or `>` for each column. By default the first is set left and the others right."""
    lines = [[printable(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = align or "<".ljust(len(header), ">")
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True)).rstrip()
        for line in lines
    )


def printable(text: str) -> str:
    """Spells out line breaks and escape codes, which a terminal would otherwise obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
