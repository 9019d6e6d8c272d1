import csv
import html
import io
from pathlib import Path

import pytest
from helpers import linf, write_folders

from linf_plugins.report.formats import FORMATS
from linf_plugins.report.tables import Table


def written(format, name):
    return FORMATS[format][1](
        Table.of([{"model": name, "eps": 0.1, "images": 100, "clean": 50.0, "parameters": 1_861_642}])
    )


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1"])
def test_a_name_is_no_formula(name):
    (row,) = csv.DictReader(io.StringIO(written("csv", name)))
    assert (row["model"], row["clean"], row["clean_low"][:5]) == (f"'{name}", "50.0", "40.38")


def test_a_name_is_no_markup():
    assert r"{[}a\_b] \textbackslash{}input\{x\} 5\% \& \$ & " in written("latex", "[a_b] \\input{x}\n5% & $")
    assert r"| a\|b \<i\> [x]\(y) | 50.00 [40.4, 59.6] |" in written("markdown", "a|b\n<i> [x](y)")


def test_names_of_classes_and_runs_stay_text_in_the_page():
    names, experiment = ("<script>alert(1)", "a&b"), "<img src=x onerror=alert(1)>$\\bad{$"
    data = write_folders(Path("data"), names, count=20)
    assert linf("train --epochs 1 --model-kwargs width=8 -j 0 --data-dir", data, "--experiment", Path(experiment)) == 0
    page = Path("runs", experiment, "report.html").read_text()
    assert "<script" not in page and "<img src=x" not in page and "http" not in page.replace("http-equiv", "")
    assert all(name in html.unescape(page) for name in (*names, experiment, "linf train --epochs 1"))
    assert page.count("data:image/svg+xml") == 2
