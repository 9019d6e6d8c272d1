import math
import re
import sys
import types
from pathlib import Path

import pytest
import timm
import torch
from helpers import assert_same, error_of, linf

from linf_plugins.runs import Run

SHAPE = "--input-size 1 8 8 --mean 0.3 --std 0.4"
PLAIN = f"{SHAPE} --keep 1"


def authors_state(hybrid=False, pixels=64, width=12):
    sizes = [(width, pixels), (width, width), *([] if hybrid else [(3, width)])]
    state = {f"fc_dist.{n}.weight": torch.randn(size) for n, size in enumerate(sizes)}
    state |= {f"fc_dist.{n}.mean_shift.running_mean": 4 + torch.randn(width) for n in range(2)}
    if not hybrid:
        return state | {"fc_dist.2.bias": torch.randn(3), "scalar": torch.tensor([2.5])}
    dense = {
        "fc_linear.0.weight": (7, width),
        "fc_linear.0.bias": (7,),
        "fc_final.weight": (3, 7),
        "fc_final.bias": (3,),
    }
    return state | {key: torch.randn(size) for key, size in dense.items()}


def by_the_formulas(state, images, q, mean=0.3, std=0.4):
    def distance(x, n):
        terms = (x[:, None] - state[f"fc_dist.{n}.weight"]).abs().sort(descending=True).values[..., :10]
        shares = q * (1 - q) ** torch.arange(10.0)
        return terms @ (shares / shares.sum()) if n else terms[..., 0]

    def linear(x, name):
        return x @ state[f"{name}.weight"].T / math.sqrt(x.shape[1]) + state[f"{name}.bias"]

    x = ((images - mean) / std).flatten(1)
    for n in range(2):
        x = distance(x, n) - state[f"fc_dist.{n}.mean_shift.running_mean"]
    if "fc_final.bias" in state:
        return linear(linear(x, "fc_linear.0").tanh(), "fc_final")
    return -(distance(x, 2) + state["fc_dist.2.bias"])


def imported():
    return timm.create_model("local-dir:runs/theirs", pretrained=True).eval()


@pytest.mark.parametrize(
    ("hybrid", "prefix", "q"), [(False, "", 1), (True, "module.", 1), (False, "module.", 0.6), (True, "", 0.8)]
)
def test_an_imported_net_computes_the_papers_formulas(hybrid, prefix, q):
    state = authors_state(hybrid)
    images = torch.rand(5, 1, 8, 8)
    torch.save({"state_dict": {prefix + key: value for key, value in state.items()}, "epoch": 9}, "theirs.pth")
    assert linf("import theirs.pth --experiment theirs", SHAPE, f"--keep {q}") == 0
    assert_same(imported()(images), by_the_formulas(state, images, q), rtol=1e-5, atol=1e-5)


def test_a_preset_describes_the_images_and_the_method(capsys):
    state = authors_state(pixels=784)
    images = torch.rand(5, 1, 28, 28)
    torch.save(state, "theirs.pth")
    assert "give --preset, or --input-size, --std" in error_of(capsys, "import theirs.pth --mean 0")
    assert linf("import theirs.pth --experiment theirs --preset sortnet-mnist-e03") == 0
    assert_same(imported()(images), by_the_formulas(state, images, 0.75, 0.1307, 0.3081), rtol=1e-5, atol=1e-5)
    results = Run(Path("runs/theirs")).results()
    assert (results["imported_from"], results["loss_scale"], results["eps"]) == ("theirs.pth", 2.5, 0.3)
    assert "imported without any" in error_of(capsys, "eval runs/theirs")
    assert "never overwritten" in error_of(capsys, "import theirs.pth --experiment theirs --preset mnist")


@pytest.mark.slow
def test_an_imported_run_is_evaluated_and_compared_like_any_other(small_data, distance_run):
    torch.save({"state_dict": authors_state()}, "theirs.pth")
    assert linf("import theirs.pth --experiment theirs --eps 0.1", PLAIN, "--data-dir", small_data) == 0
    results = Run(Path("runs/theirs")).results()
    assert results["images"] == 45
    assert results["certified"] <= results["pgd"] <= results["clean"]
    assert "<img" in Path("runs/theirs/report.html").read_text("utf-8")
    assert linf("compare runs/theirs", distance_run, "--attacks none") == 0
    assert linf("train --resume runs/theirs") == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc_dist.1.mean_shift.running_mean": None}, "has no fc_dist.1.mean_shift.running_mean"),
        ({"fc_dist.1.weight": None}, "has no fc_dist.1.weight"),
        ({"fc_dist.0.weight": torch.zeros(12, 784)}, "fc_dist.0.weight has the shape (12, 784), not (12, 64)"),
        ({"fc_dist.2.weight": torch.zeros(3)}, "fc_dist.2.weight has the shape (3,)"),
        ({"fc_dist.2.bias": torch.zeros(1)}, "fc_dist.2.bias has the shape (1,), not (3,)"),
        ({"fc_dist.2.bias": torch.full((3,), math.nan)}, "fc_dist.2.bias is not a tensor of finite"),
        ({"module.fc_dist.0.bias": torch.zeros(12)}, "module.fc_dist.0.bias is not part of"),
        ({"module.scalar": torch.ones(1)}, "scalar and module.scalar are two names"),
        ({"fc_final.weight": torch.zeros(3, 7)}, "has no fc_linear.weight"),
        ({"fc_dist.999999999.weight": torch.zeros(3, 7)}, "has no fc_dist.3.weight"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_key(changes, message, capsys):
    torch.save({key: value for key, value in (authors_state() | changes).items() if value is not None}, "theirs.pth")
    assert message in error_of(capsys, "import theirs.pth", PLAIN)
    assert not Path("runs").exists()


class Code:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_damaged_files_and_code_are_refused(capsys):
    torch.save(authors_state(), whole := Path("whole.pth"))
    torch.save({"state_dict": authors_state(), "extra": Code()}, "code.pth")
    Path("cut.pth").write_bytes(whole.read_bytes()[:-99])
    Path("text.pth").write_text("not a checkpoint")
    Path("empty.pth").touch()
    for name in ("code.pth", "cut.pth", "text.pth", "empty.pth", "missing.pth"):
        assert name in error_of(capsys, "import", name, PLAIN)
    assert not Path("ran").exists()


def as_icml(state):
    """Return the state under the ICML 2021 code's names, with its distance weights as 1 × 1 convolutions."""
    names = {
        r"fc_dist\.2\.": "feature.fc_last.",
        r"fc_dist\.(\d)\.mean_shift": r"feature.fc.\1.normalize",
        "fc_dist": "feature.fc",
        r"fc_linear\.0": "predictor.fc1",
        "fc_final": "predictor.fc2",
    }
    renamed = {}
    for key, value in state.items():
        value = value[..., None, None] if re.fullmatch(r"fc_dist\.\d\.weight", key) else value
        for pattern, name in names.items():
            key = re.sub(pattern, name, key)
        renamed[f"module.{key}"] = value
    renamed.pop("module.scalar", None)
    return renamed


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_checkpoint_of_the_icml_code(hybrid, capsys):
    state = authors_state(hybrid)
    images = torch.rand(5, 1, 8, 8)
    torch.save({"state_dict": (icml := as_icml(state))}, "theirs.pth")
    assert linf("import theirs.pth --experiment theirs", SHAPE) == 0
    assert_same(imported()(images), by_the_formulas(state, images, 1), rtol=1e-5, atol=1e-5)
    del icml["module.feature.fc.1.normalize.running_mean"]
    torch.save(icml, "theirs.pth")
    assert "has no feature.fc.1.normalize.running_mean" in error_of(capsys, "import theirs.pth", SHAPE)


def test_the_modules_in_the_icml_optimiser_state_are_never_imported_or_run(monkeypatch):
    class NormDistConv(torch.nn.Linear):
        def __setstate__(self, state):
            Path("ran").touch()

    NormDistConv.__module__ = "norm_dist"
    NormDistConv.__qualname__ = "NormDistConv"
    module = types.ModuleType("norm_dist")
    module.NormDistConv = NormDistConv
    layers = [NormDistConv(2, 2), torch.nn.Linear(2, 2)]
    optimizer = torch.optim.AdamW([{"params": layer.weight, "module": layer} for layer in layers])
    state = authors_state()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "norm_dist", module)
        content = {"state_dict": as_icml(state), "optimizer": optimizer.state_dict()}
        torch.save(content, "theirs.pth")

    assert linf("import theirs.pth --experiment theirs", SHAPE) == 0

    images = torch.rand(5, 1, 8, 8)
    assert_same(imported()(images), by_the_formulas(state, images, 1), rtol=1e-5, atol=1e-5)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("hybrid", "flags"),
    [(True, "--preset sortnet-cifar10-e8"), (True, "--preset scaled-cifar10-e8"), (False, SHAPE), (True, SHAPE)],
)
def test_sortnets_q_is_never_guessed(hybrid, flags, capsys):
    torch.save(authors_state(hybrid, pixels=3072), "theirs.pth")
    assert "give --keep" in error_of(capsys, "import theirs.pth", flags)
    assert not Path("runs").exists()
