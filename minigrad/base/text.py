"""Numbers and users' text, made fit for reports and pictures."""

import linecache
import os

from minigrad.base.source import Source


def printable(text: str) -> str:
    """Control characters become escapes, so that the text cannot steer a terminal or end a comment."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def amount(count: float, unit: str = "B") -> str:
    """Three digits and a decimal prefix: 4.1 kB, 795 TFLOP."""
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5 or prefix == "T":
            break
        count /= 1000
    digits = f"{count:.3g}" if count < 999.5 else f"{count:,.0f}"
    return f"{digits} {prefix + unit if prefix or unit != 'B' else 'bytes'}".rstrip()


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("es" if noun.endswith("ch") else "s") * (count != 1)


def place(source: Source) -> str:
    return printable(f"{os.path.basename(source.file)}:{source.line}")


def code_at(source: Source) -> str:
    """The text of the line, or nothing if it is not to be had."""
    return printable(linecache.getline(source.file, source.line).strip())
