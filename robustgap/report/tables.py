"""Format a table as CSV, Markdown and LaTeX, with the same rounding as on the HTML page."""

import re
import unicodedata
from dataclasses import dataclass

import pandas as pd

from robustgap.analysis.cells import csv_text
from robustgap.report.blocks import DASH, Column, Table, fixed


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    bold: bool = False
    hint: str = ""
    shade: float = 0.0  # from -1 to 1


def cells(table: Table) -> list[list[Cell]]:
    rows = range(len(table.columns[0].values))
    return [[_cell(column, row) for column in table.columns] for row in rows]


def _cell(column: Column, row: int) -> Cell:
    value, digits = column.values[row], column.digits
    if digits is None:
        return Cell(" ".join(str(value).split()))
    if pd.isna(value):
        return Cell(DASH)
    text, hints, bold, shade = fixed(value, digits), [], False, 0.0
    if column.std is not None and not pd.isna(column.std[row]):
        text += f" ± {fixed(column.std[row], digits)}"
    if column.low is not None and column.high is not None and not pd.isna(column.low[row]):
        low, high = column.low[row], column.high[row]
        interval = f"[{fixed(low, digits)}, {fixed(high, digits)}]"
        if column.std is None:
            text += f" {interval}"
        else:
            hints.append(f"95% interval {interval}")
            bold = low > 0 or high < 0
    if column.n is not None:
        hints.append(f"n = {column.n[row]}")
    if column.scale is not None:
        blank, full = column.scale
        shade = max(-1, min(1, (value - blank) / (full - blank)))
    return Cell(text, float(value), bold, "; ".join(hints), shade)


def as_csv(table: Table) -> str:
    """The std, the interval and n get their own columns. A missing number is an empty cell."""
    columns = []
    for column in table.columns:
        if column.digits is None:
            columns.append([column.title, *column.values])
            continue
        parts = {"": column.values, " std": column.std, " low": column.low, " high": column.high}
        for suffix, values in parts.items():
            if values is not None:
                numbers = ["" if pd.isna(v) else fixed(v, column.digits) for v in values]
                columns.append([column.title + suffix, *numbers])
        if column.n is not None:
            columns.append([f"{column.title} n", *column.n])
    return csv_text(zip(*columns, strict=True))


def _markdown(text: str) -> str:
    # Underscores inside a word, and brackets that form no link, are safe and stay unescaped.
    special = r"[\\`*<>|&$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])"
    return re.sub(special, lambda match: "\\" + match[0], " ".join(text.split()))


def as_markdown(table: Table) -> str:
    rows = [
        [_markdown(column.title) for column in table.columns],
        [":--" if column.digits is None else "--:" for column in table.columns],
        *(
            [f"**{_markdown(cell.text)}**" if cell.bold else _markdown(cell.text) for cell in row]
            for row in cells(table)
        ),
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_markdown(table.caption)}\n"


_LATEX = {
    **{letter: "\\" + letter for letter in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "`": "{`}", '"': "''", "*": "{*}"},
    **{"±": r"$\pm$", "×": r"$\times$", "≤": r"$\leq$", "≥": r"$\geq$", "²": "$^2$", "−": "$-$"},
    **{DASH: "--", "—": "---", "’": "'", "∞": r"$\infty$"},
}
_GREEK = re.compile(r"GREEK SMALL LETTER (?!OMICRON)(\w+)")


def _latex_letter(letter: str) -> str:
    if letter in _LATEX:
        return _LATEX[letter]
    if greek := _GREEK.fullmatch(unicodedata.name(letter, "")):
        return f"$\\{greek[1].lower().replace('lamda', 'lambda')}$"
    parts = unicodedata.normalize("NFD", letter)
    # pdflatex fails on a letter that is not in its default fonts, so write its code point instead.
    in_font = parts[0].isascii() and "\u0328" not in parts and ord(letter) < 0x180
    if in_font and letter.isprintable() or letter in "ßøØæÆłŁ":
        return letter
    return f"U+{ord(letter):04X}"


def _latex(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    text = re.sub(r"(?<![\w-])-(?=\d)", "−", text)
    parts = ("".join(map(_latex_letter, part)) for part in re.split("(?<=-)(?=-)", text))
    escaped = "{}".join(parts)
    return "{}" + escaped if escaped.startswith("[") else escaped  # LaTeX reads \\[ as a length


def as_latex(table: Table) -> str:
    """A LaTeX float that needs booktabs. If graphicx is loaded, a wide table shrinks to fit."""

    def line(texts: list[str]) -> str:
        return " & ".join(texts) + r" \\"

    def bold(cell: Cell) -> str:
        return rf"\textbf{{\boldmath {_latex(cell.text)}}}" if cell.bold else _latex(cell.text)

    alignment = "".join("l" if column.digits is None else "r" for column in table.columns)
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_latex(table.caption)}}}",
        rf"\label{{tab:{table.name}}}",
        r"\smallskip",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line([_latex(column.title) for column in table.columns]),
        r"\midrule",
        *(line([bold(cell) for cell in row]) for row in cells(table)),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
