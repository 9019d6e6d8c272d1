"""A table as a booktabs `tabular` that pdflatex compiles, whatever the names hold."""

import unicodedata
from dataclasses import replace

from .tables import Table

_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"$\\{name.title() if character.isupper() else name}$" for character, name in _GREEK.items()},
    **{character: character for character in "ßøØæÆłŁ"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\, a bracket or a star would be read as its argument
    "*": "{*}",
    "–": "--",
    "—": "---",
    "’": "'",
    "ℓ": r"$\ell$",
    "∞": r"$_\infty$",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
    "×": r"$\times$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True))


def _character(character: str) -> str:
    """One that LaTeX's own fonts lack is shown by its code."""
    if character in _COMMANDS or " " <= character <= "~":
        return _COMMANDS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"U+{ord(character):04X}"


def _escaped(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _figure(cell: str) -> str:
    """An interval goes under its figure, so that the table fits a page."""
    value, _, spread = cell.partition(" ")
    if spread.startswith("["):
        return rf"\shortstack[r]{{{value}\\{{\tiny{_escaped(spread)}}}}}"
    return _escaped(cell)


def as_latex(table: Table) -> str:
    """Costs are left out, unless the columns were chosen."""
    table = table if table.chosen else replace(table, chosen=list(table.measures))
    names, columns = len(table.leading), table.columns
    lines = [
        f"% Needs \\usepackage{{booktabs}}. {_escaped(table.caption)}",
        r"\begingroup\setlength{\tabcolsep}{4pt}%",
        rf"\begin{{tabular}}{{{'l' * names}{'r' * len(columns)}}}",
        r"\toprule",
        rf"\multicolumn{{{names + len(columns)}}}{{c}}{{{_escaped(table.title)}}} \\",
        r"\midrule",
        " & ".join(map(_escaped, table.header)) + r" \\",
    ]
    for n, (row, cells) in enumerate(zip(table.rows, table.cells(), strict=True)):
        if not n or (table.has_several_radii and not row.get("published") and row["eps"] != table.rows[n - 1]["eps"]):
            lines.append(r"\midrule")
        figures = (
            _figure(cell) if key in table.measures else _escaped(cell)
            for key, cell in zip(columns, cells[names:], strict=True)
        )
        lines.append(" & ".join([*map(_escaped, cells[:names]), *figures]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}%", r"\endgroup", ""])
