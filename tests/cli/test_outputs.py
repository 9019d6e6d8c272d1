"""A command never overwrites a run's files, its own inputs, or another of its outputs."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import error_of, linf, write_folders


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval run --json", "results.json"),
        ("eval run --per-image", "summary.csv"),
        ("export run --onnx", "model.safetensors"),
        ("compare run --markdown", "README.md"),
        ("bench proofs --json", "config.json"),
    ],
)
def test_no_output_overwrites_a_runs_file(command, name, link, distance_run, capsys):
    file = Path(shutil.copytree(distance_run, "run")) / name
    if link is os.link:  # Outputs are renamed into place, which only detaches a hard link.
        link(file, "link")
        assert linf("eval run --attacks none --json link") == 0
    else:
        if link:
            link(file, "link")
        assert "never overwritten" in error_of(capsys, command, Path("link") if link else file)
    assert file.read_bytes() == (distance_run / name).read_bytes()


def test_no_output_overwrites_an_input_or_another_output(distance_run, capsys):
    data = write_folders(Path("data"), "012")
    shutil.copy(distance_run / "model.safetensors", "own.safetensors")
    Path("own.csv").write_text("method,dataset,eps,certified,source\nTheirs,toy,0.1,12.5,A paper")
    for command in (
        "eval --checkpoint own.safetensors --json own.safetensors",
        f"plot radius --data-dir {data} -o {data}/0/0.png --",
        "compare --published toy --published-csv own.csv --csv own.csv",
    ):
        assert "is an input" in error_of(capsys, command, distance_run)
    assert "two outputs" in error_of(capsys, "eval --json out --per-image out", distance_run)
