import csv
import shutil
import subprocess
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from helpers import error_of, linf, toy_tensors

import linf_plugins
from linf_plugins.report.formats import FORMATS
from linf_plugins.report.tables import Table
from linf_plugins.runs import read_json


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_data):
    """Three seeds, and one run that differs in more."""
    output = tmp_path_factory.mktemp("seeds")
    for name, flags in {"net-s0": "--seed 0", "net-s1": "--seed 1", "net-s2": "--seed 2", "slow": "--lr 0.01"}.items():
        tiny = "train --epochs 2 -b 32 --model-kwargs width=16 -j 0 --attacks none --data-dir"
        assert linf(tiny, small_data, flags, "--output", output, "--experiment", name) == 0
    return sorted(output.iterdir())


def test_several_radii_give_what_each_gives_alone(distance_run):
    both = linf_plugins.evaluate(distance_run, eps=[0.05, "51/255"], attacks="pgd")
    alone = [linf_plugins.evaluate(distance_run, eps=eps, attacks="pgd") for eps in (0.05, 0.2)]
    figures = [[(row["eps"], row["pgd"], row["certified"]) for row in rows] for rows in (both, alone)]
    assert figures[0] == figures[1] and both[0]["certified"] > both[1]["certified"]
    assert isinstance(linf_plugins.evaluate(distance_run, eps=[0.1], attacks="none"), list)


def test_radii_may_stand_before_the_model(distance_run):
    assert linf("eval --eps 0.05 8/255", distance_run, "--attacks none --json out.json --per-image out.csv") == 0
    assert [row["eps"] for row in read_json(Path("out.json"))["rows"]] == [0.05, 8 / 255]
    assert len(Path("out.csv").read_text().splitlines()) == 1 + 2 * 45


def test_seeds_become_a_mean_and_a_standard_deviation(runs, small_data):
    assert linf("compare", *runs, "--group-seeds --eps 0.01 8/255 --attacks pgd --output out") == 0
    rows = list(csv.DictReader(Path("out/comparison.csv").read_text().splitlines()))
    assert [(row["model"], row["seeds"]) for row in rows] == [("net", "3"), ("slow", "")] * 2
    each = [linf_plugins.evaluate(run, eps=8 / 255, attacks="none")["certified"] for run in runs[:3]]
    assert (float(rows[2]["certified"]), float(rows[2]["certified_std"])) == (fmean(each), stdev(each))
    latex = Path("out/comparison.tex").read_text()
    assert stdev(each) and "net & 8/255 & " in latex and rf"{fmean(each):.2f} $\pm$ {stdev(each):.2f}" in latex
    assert all(small_data.name in path.read_text("utf-8") for path in Path("out").iterdir())


def test_labels_and_columns_shape_the_table(runs):
    layout = dict(labels=["Our net", "Slower"], columns=["certified", "pgd", "parameters"], dataset_name="Toys")
    rows = linf_plugins.compare(runs, group_seeds=True, pgd_steps=3, pgd_restarts=2, intervals=False, **layout)
    header, _, first, second, _, caption = (rows.folder / "comparison.md").read_text("utf-8").splitlines()
    assert header == "| model | certified | PGD-3 × 2 | parameters |" and caption.startswith(
        "Results on Toys, ε = 0.1."
    )
    assert first.startswith("| Our net |") and "[" not in second and "autoattack" not in rows[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--labels a b", "2 labels for 4"),
        ("--columns clean robust", "expected one of clean"),
        ("--columns autoattack --attacks pgd", "--attacks does not"),
        ("--eps 0.1 8", "8/255"),
    ],
)
def test_a_mistake_in_the_layout_is_found_before_any_attack(flags, cause, runs, capsys):
    assert cause in error_of(capsys, "compare", *runs, flags)
    assert not Path("runs").exists()


def test_one_seed_does_not_count_twice(runs, capsys):
    assert "the same seed" in error_of(capsys, "compare", runs[0], shutil.copytree(runs[0], "copy"), "--group-seeds")


def test_pgd_takes_its_steps_and_restarts():
    net, (images, _) = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3)), toy_tensors(4)
    starts = []
    net.register_forward_pre_hook(
        lambda _, inputs: starts.append(inputs[0].clone()) if inputs[0].requires_grad else None
    )
    linf_plugins.evaluate(net, (images, net(images).argmax(1)), eps=1e-5, attacks="pgd", pgd_steps=3, pgd_restarts=2)
    assert len(starts) == 20 + 6 and not torch.equal(starts[-6], starts[-3])  # the first 20 test the gradients


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize("names", [["linf_dist_tiny.e01_fmnist"], ["[a_b] \\x{}\n5% & $", "*ℓ∞ λΩ é ş", "中"]])
def test_the_latex_compiles_and_fits_the_page(names):
    figures = {"dataset": "a_b #1", "images": 100, "clean": 50.0, "pgd": 40.0, "autoattack": 35.0, "certified": 30.0}
    table = Table.of([{"model": name, "eps": eps, **figures} for eps in (0.1, 8 / 255) for name in names])
    Path("table.tex").write_text(FORMATS["latex"][1](table), "utf-8")
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\noindent\input{table}\end{document}"
    log = subprocess.run(
        ["pdflatex", "-halt-on-error", page], check=True, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert b"Output written" in log.stdout and b"Overfull" not in log.stdout
