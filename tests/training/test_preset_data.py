"""Presets are listed, find or download their data, and can be timed without training."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from helpers import error_of, linf, write_idx
from torchvision import datasets

import linf_plugins
from linf_plugins.runs import Run

SMALL = "--epochs 1 --model-kwargs width=8 --attacks none"


@pytest.fixture
def mirror(monkeypatch):
    """torchvision downloads MNIST and Fashion-MNIST from a local server. This is the list of what it asked for."""
    folder, requests = write_idx(Path("served").resolve(), zipped=True, side=28, classes=10), []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        files = [(file.name, hashlib.md5(file.read_bytes()).hexdigest()) for file in folder.iterdir()]
        for kind in (datasets.MNIST, datasets.FashionMNIST):
            monkeypatch.setattr(kind, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
            monkeypatch.setattr(kind, "resources", files)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requests
        server.shutdown()


@pytest.mark.parametrize(("preset", "dataset"), [("fashion-mnist-quick", "fashion-mnist"), ("mnist-long", "mnist")])
def test_a_preset_downloads_its_data_once(preset, dataset, mirror):
    assert linf("train --experiment a --preset", preset, SMALL) == 0
    asked, results = len(mirror), Run(Path("runs/a")).results()
    assert asked >= 4
    assert (results["dataset"], results["images"]) == (dataset, 45)
    assert linf_plugins.evaluate("runs/a", attacks=[])["certified"] == results["certified"]
    assert len(mirror) == asked


def test_a_download_that_fails_is_named_and_can_be_repeated(mirror, capsys):
    (file := Path("served/t10k-images-idx3-ubyte.gz")).write_bytes((whole := file.read_bytes())[:99])
    assert linf("train --preset mnist-long", SMALL) == 2
    assert "could not be downloaded; give --data-dir" in capsys.readouterr().err
    assert not Path("runs").exists()
    file.write_bytes(whole)
    assert linf("train --preset mnist-long", SMALL) == 0


def test_data_that_cannot_be_downloaded_gets_an_error_with_the_expected_layout(capsys):
    assert "train/WNID/*.JPEG" in error_of(capsys, "train --preset pyramid-vit-b16")


def test_presets_are_listed_with_their_data_and_expected_accuracy(capsys):
    assert linf("presets") == 0
    rows = {line.split()[0]: " ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert "cifar10 linf_dist_hybrid_base 8/255 800 35.42 certified (Zhang et al., ICML 2021)" in rows["cifar10-hybrid"]
    assert all(preset["name"] in rows and preset["dataset"] for preset in linf_plugins.presets())


def test_a_dry_run_describes_the_run_and_writes_nothing(small_data, capsys):
    assert linf("train --dry-run --epochs 7 -b 32 --model-kwargs width=8 --data-dir", small_data) == 0
    model, data, schedule, time = capsys.readouterr().out.splitlines()
    assert f"{64 * 8 + 8 * 3 + 3} parameters" in model
    assert "128 images of 1 × 8 × 8" in data
    assert "7 epochs of 4 updates" in schedule
    assert time.startswith("Time: about")
    assert not Path("runs").exists()
