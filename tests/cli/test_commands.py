import csv
from pathlib import Path
from unittest import mock

import pytest
from helpers import error_of, linf, write_folders

from linf_plugins.bench.check import CHECKS
from linf_plugins.runs import Run, read_json


def test_eval_repeats_a_runs_own_results(distance_run, capsys):
    assert linf("eval", distance_run, "--json out.json") == 0
    ours, saved = read_json(Path("out.json")), Run(distance_run).results()
    assert all(ours[key] == saved[key] for key in ("format_version", "eps", "images", "clean", "certified"))
    assert (
        ours["certified"] <= ours["worst_case"] <= ours["pgd"] <= ours["clean"]
        and "relaxed PGD" in capsys.readouterr().out
    )


def test_eval_names_the_attack_that_autoattack_skipped(distance_run, capsys):
    assert linf("eval", distance_run, "--attacks autoattack --eps 204/255 --limit 5 --json out.json") == 0
    results = read_json(Path("out.json"))
    assert (results["images"], results["eps"], results["autoattack"]) == (
        5,
        0.8,
        0,
    ) and "skipped apgd-t" in capsys.readouterr().out


def test_eval_of_an_unsplit_folder_leaves_the_training_images_out():
    data = write_folders(Path("data"), count=30)
    assert linf("train --experiment run --num-classes 5 --epochs 1 --model-kwargs width=8 -j 0 --data-dir", data) == 0
    assert linf("eval runs/run --attacks none --json out.json --data-dir", data) == 0
    assert read_json(Path("out.json"))["images"] == 3


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--attacks pdg", "pdg"),
        ("--json no/out.json", "no does not exist"),
        ("--attacks pgd", "--eps"),
        ("--eps 0.1 --audit", "has none"),
        ("--eps 0.1 --attacks relaxed", "relaxed"),
    ],
)
def test_mistakes_in_eval(vit_run, flags, named, capsys):
    assert named in error_of(capsys, "eval", vit_run, flags)


def test_a_mistyped_run_is_named(capsys):
    assert "runs/fashoin is neither" in error_of(capsys, "eval runs/fashoin")


def test_compare(distance_run, vit_run, capsys):
    Path("own.csv").write_text(
        "method,dataset,eps,certified,source\nTheirs,toy,0.1,12.5,A paper\nOther,toy,0.3,50,A paper"
    )
    flags = "--attacks pgd relaxed --published toy --published-csv own.csv --output out --latex table.tex"
    assert linf("compare", distance_run, vit_run, flags) == 0
    distance, vit, published = csv.DictReader(Path("out/comparison.csv").read_text().splitlines())
    assert float(distance["certified"]) == Run(distance_run).results()["certified"] and vit["certified"] == ""
    assert (distance["flops"], distance["parameters"]) == (str(64 * 64 + 64 * 3), str(64 * 64 + 64 * 3 + 3))
    assert int(vit["flops"]) == 4 * 48 * 16 + 5 * 16 * (48 + 16 + 64) + 2 * 5 * 5 * 16 + 16 * 3
    assert (published["published"], published["certified"], published["source"], published["certified_low"]) == (
        "True",
        "12.5",
        "A paper",
        "",
    )
    assert len(read_json(Path("out/comparison.json"))["rows"]) == 3
    texts = [
        capsys.readouterr().out,
        *(Path(name).read_text() for name in ("table.tex", "out/comparison.md", "out/report.html")),
    ]
    assert all("Theirs (published)" in text for text in texts)


def test_compare_never_writes_into_a_run(distance_run, capsys):
    assert "would be overwritten" in error_of(capsys, "compare", distance_run, "--output", distance_run)


@pytest.mark.slow
def test_bench_measures_every_part():
    assert linf("bench kernels steps presets pyramid proofs --quick --json out.json") == 0
    results = read_json(Path("out.json"))
    assert [len(results[part]["rows"]) for part in ("kernels", "steps", "pyramid", "proofs")] == [6, 4, 4, 6]
    assert [row["exact, ms"] > 0 and row["dense, ms"] > 0 for row in results["presets"]["rows"]] == [True] * 4
    assert all(row["× faster than cdist"] > 0 for row in results["kernels"]["rows"][:4])


@pytest.mark.slow
def test_check_passes_here():
    assert linf("check --json check.json") == 0
    results = read_json(Path("check.json"))
    assert [outcome["passed"] for outcome in results["checks"].values()] == [True] * 5 and results["versions"]["torch"]
    assert not Path("runs").exists()


def test_a_failed_check_sets_the_status_and_names_no_folder(monkeypatch, capsys):
    def broken(device):
        raise OSError(f"cannot open {Path.cwd()}/my name/kernel.so or C:\\Users\\my name\\kernel.dll")

    with mock.patch.dict(CHECKS, {"kernels": broken, "proofs": lambda device: "sound"}, clear=True):
        assert linf("check --json check.json") == 1
    kernels, proofs = read_json(Path("check.json"))["checks"].values()
    assert kernels["detail"] == "OSError: cannot open …/kernel.so or …/kernel.dll" and proofs["passed"]
    assert "FAILED" in capsys.readouterr().out
