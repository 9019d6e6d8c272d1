"""CSV files as spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .errors import UsageError


def plain(name: str) -> str:
    """Without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def read_text(path: Path, mebibytes: int) -> str:
    if path.stat().st_size > mebibytes << 20:
        raise UsageError(f"{path} is larger than the {mebibytes} MiB that such a file may have")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not in UTF-8; save it so ({error})") from error


def read_rows(
    path: Path,
    mebibytes: int,
    required: Sequence[str],
    optional: Sequence[str] = (),
    synonyms: Mapping[str, str] | None = None,
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row below the header, with its line. Columns are keyed by their `plain` names.

    The header may follow a title, and cells may be separated by commas, semicolons or tabs.
    """

    def as_header(cells: list[str]) -> list[str]:
        return [(synonyms or {}).get(name, name) for name in map(plain, cells)]

    text = read_text(path, mebibytes)
    try:
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            headers = map(as_header, reader)
            if header := next((names for names in headers if set(map(plain, required)) <= set(names)), None):
                break
        else:
            raise UsageError(f"{path} has no header with the columns {', '.join(required)}")
        if twice := [name for name in (*required, *optional) if header.count(plain(name)) > 1]:
            raise UsageError(f"{path} has two columns named {twice[0]}")
        for row in reader:
            cells = [re.sub(r"[\s\x00-\x1f]+", " ", cell).strip() for cell in row]
            if any(cells[len(header) :]):
                raise UsageError(
                    f"{path}, line {reader.line_num}: more cells than columns; quote cells that contain {delimiter!r}"
                )
            if any(cells) and as_header(cells) != header:
                yield reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}") from error
