import csv
import ctypes
import io
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from helpers import error_of, linf

from linf_plugins import main
from linf_plugins.bench.check import CHECKS
from linf_plugins.runs import Run, read_json


def test_compare_writes_every_format_with_published_rows(distance_run, vit_run, capsys):
    Path("own.csv").write_text(
        "method,dataset,eps,certified,source\nTheirs,toy,0.1,12.5,A paper\nOther,toy,0.3,50,A paper"
    )
    flags = "--attacks pgd relaxed --published toy --published-csv own.csv --output out --latex table.tex"
    assert linf("compare", distance_run, vit_run, flags) == 0
    distance, vit, published = csv.DictReader(Path("out/comparison.csv").read_text().splitlines())
    assert float(distance["certified"]) == Run(distance_run).results()["certified"]
    assert vit["certified"] == ""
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
    assert [outcome["passed"] for outcome in results["checks"].values()] == [True] * 5
    assert results["versions"]["torch"]
    assert not Path("runs").exists()


def test_a_failed_check_sets_the_status_and_names_no_folder(monkeypatch, capsys):
    def broken(device):
        raise OSError(f"cannot open {Path.cwd()}/my name/kernel.so or C:\\Users\\my name\\kernel.dll")

    with mock.patch.dict(CHECKS, {"kernels": broken, "proofs": lambda device: "sound"}, clear=True):
        assert linf("check --json check.json") == 1
    kernels, proofs = read_json(Path("check.json"))["checks"].values()
    assert kernels["detail"] == "OSError: cannot open …/kernel.so or …/kernel.dll"
    assert proofs["passed"]
    assert "FAILED" in capsys.readouterr().out


def test_help_starts_with_examples_and_shows_the_defaults_that_a_run_uses(distance_run, capsys):
    with pytest.raises(SystemExit):
        linf("train --help")
    text = " ".join(capsys.readouterr().out.split())
    assert text.index("linf train --preset mnist-long") < text.index("--data-dir DATA_DIR")
    lr = yaml.safe_load((distance_run / "args.yaml").read_text())["lr"]
    assert f"learning rate (default: {lr:g}; for timm's models 0.001)" in text
    assert "(default: 3/255)" in text
    assert "initial temperature (default: 2)" in text  # as under --relaxation lse


def test_main_tunes_the_allocator_only_when_it_is_the_program(monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(sys, "argv", ["linf", "nonsense"])
    with mock.patch.object(ctypes, "CDLL") as load_library:
        assert main(["nonsense"]) == 2
        load_library().mallopt.assert_not_called()
        assert main() == 2
        load_library().mallopt.assert_called()


def test_main_restores_the_callers_output_stream(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    assert main(["presets"]) == 0
    assert stream.errors == "strict"
    assert b"\\u03b5" in stream.buffer.getvalue()
