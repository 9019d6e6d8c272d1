import csv
import io
import shutil
import subprocess
from pathlib import Path

import pytest

from linf_plugins.report import Table, summarize_seeds
from linf_plugins.report.page import render_page
from linf_plugins.report.tables import to_csv, to_latex, to_markdown


def table_of(name="net", columns=None, **figures):
    return Table.from_results([{"model": name, "eps": 0.1, "images": 100, "clean": 50.0, **figures}], columns)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1"])
def test_a_name_is_not_a_formula_in_csv(name):
    (row,) = csv.DictReader(io.StringIO(to_csv(table_of(name))))
    assert row["model"] == f"'{name}"


def test_a_name_is_not_markup_in_latex():
    assert r"{[}a\_b] \textbackslash{}input\{x\} 5\% \& \$ & " in to_latex(table_of("[a_b] \\input{x}\n5% & $"))


def test_a_name_is_not_markup_in_markdown():
    assert r"| a\|b \<i\> [x]\(y) | 50.00 [40.4, 59.6] |" in to_markdown(table_of("a|b\n<i> [x](y)"))


@pytest.mark.parametrize(("count", "text"), [(12, "12"), (999_499, "999k"), (999_600, "1M"), (1_861_642, "1.86M")])
def test_counts_have_three_digits(count, text):
    assert table_of(columns=["parameters"], parameters=count).text_rows()[1] == ["net", text]


def test_unknown_flops_are_a_dash():
    table = table_of(columns=["clean", "flops"], parameters=10, flops=None)
    assert r" & -- \\" in to_latex(table)
    assert "| – |" in to_markdown(table)
    assert "<td>–</td>" in render_page("", table, [], "")
    assert table.records()[0]["flops"] is None
    assert dict(zip(*table_of(parameters=10, flops=None).text_rows(), strict=True))["FLOPs"] == "–"


def test_a_grouped_row_includes_the_error_from_sampling_images():
    seeds = [{"model": "net", "eps": 0.1, "images": 60, "clean": clean} for clean in (51.7, 52.7, 53.7)]
    table = Table.from_results([summarize_seeds(seeds)])
    assert table.summary() == {"clean": "52.70 [40.2, 64.8]"}
    assert table.rows[0]["clean_std"] == pytest.approx(1)
    assert "cover the sampling of images and seeds" in table.caption


def test_rows_on_different_splits_never_look_alike():
    shared = {"model": "net", "eps": 0.1, "images": 60, "clean": 50.0, "dataset": "toys"}
    table = Table.from_results([shared | {"split": split} for split in ("test", "val", "holdout", "train", "whole")])
    assert [row[1] for row in table.text_rows()[1:]] == [
        "toys, test split",
        "toys, validation split",
        "toys, held out from training",
        "toys, training examples",
        "toys",
    ]


def test_corrupted_copies_of_an_image_count_as_one_image():
    corruptions = {"fog": {"1": 50.0, "2": 50.0}, "snow": {"1": 50.0, "2": 50.0}}
    (row,) = table_of(corrupted=50.0, corrupted_images=400, corruptions=corruptions).rows
    assert row["corrupted_interval"] == row["clean_interval"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.slow
@pytest.mark.parametrize("names", [["linf_dist_tiny"], ["[a_b] \\x{}\n5% & $", "*ℓ∞ λΩ é ş", "中"]])
def test_the_latex_compiles_and_fits_the_page(names):
    figures = {"dataset": "a_b #1", "images": 100, "clean": 50.0, "pgd": 40.0, "autoattack": 35.0, "certified": 30.0}
    figures |= {"baseline": "old", "difference_covers": "the sampling of images only"}
    figures["difference"] = {"clean": {"mean": -1.0, "low": -12.0, "high": 10.0}}
    table = Table.from_results([{"model": name, "eps": eps, **figures} for eps in (0.1, 8 / 255) for name in names])
    Path("table.tex").write_text(to_latex(table), "utf-8")
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\noindent\input{table}\end{document}"
    log = subprocess.run(
        ["pdflatex", "-halt-on-error", page], check=True, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert b"Output written" in log.stdout
    assert b"Overfull" not in log.stdout
