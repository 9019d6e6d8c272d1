import csv
import json
import math
import re
from fractions import Fraction
from pathlib import Path

import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import assert_same, error_of, linf, scrambled, toy_tensors

import linf_plugins
from linf_plugins.exporting.circuits import VERIFIERS
from linf_plugins.layers import Ensemble, SparseDistance

OPERATORS = {
    "alpha-beta-crown": {"Add", "Concat", "Flatten", "Gather", "Gemm", "Max", "Min", "Mul", "ReduceMax"},
    "marabou": {"Concat", "Flatten", "Gemm"},
}


@torch.no_grad()
def pruned(**kwargs):
    """Return a random pruned net whose neurons differ in size. Some have no terms."""
    sizes = {
        "img_size": (6, 8),
        "in_chans": 2,
        "width": [9, 7],
        "num_classes": 3,
        "mean": [0.4, 0.5],
        "std": [0.2, 0.3],
    }
    model = timm.create_model("linf_pruned", depth=2 if "head_width" in kwargs else 3, **sizes | kwargs)
    for layer in model.modules():
        if isinstance(layer, SparseDistance):
            segments = torch.randint(2, layer.counts.numel(), layer.indices.shape)
            layer.counts.copy_(segments.bincount(minlength=layer.counts.numel()).view(-1, 2))
            layer.bias.normal_()
    return model.eval()


MODELS = {
    "plain": pruned,
    "stems": lambda: pruned(stem="pooled", downsample=2),
    "mean": lambda: Ensemble([pruned() for _ in range(3)]).eval(),
    **{f"median of {n}": lambda n=n: Ensemble([pruned() for _ in range(n)], median=True).eval() for n in (2, 3, 4, 5)},
}


def run(graph, images):
    return torch.from_numpy(onnxruntime.InferenceSession(graph).run(["logits"], {"images": images.numpy()})[0])


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("kind", MODELS)
def test_a_pruned_net_is_exported_bit_for_bit_without_a_scan(kind):
    model = MODELS[kind]()
    assert linf_plugins.export(model, "net.onnx")["bit_exact"]
    onnx.checker.check_model("net.onnx", full_check=True)
    assert "Scan" not in {node.op_type for node in onnx.load("net.onnx").graph.node}
    for count in (0, 1, 40):
        images = torch.rand(count, 2, 6, 8)
        assert_same(run("net.onnx", images), model(images))
    assert_same(linf_plugins.to_plain_torch(model)(images), model(images))
    images[1, 1, 5, 6] = math.nan
    assert run("net.onnx", images).isnan().all(1).nonzero().tolist() == [[1]]


def test_a_pruned_hybrid_is_exported_up_to_rounding():
    model = pruned(head_width=5)
    info = linf_plugins.export(model, "net.onnx")
    assert not info["bit_exact"]
    assert info["radius_per_margin"] is None
    for count in (0, 5):
        images = torch.rand(count, 2, 6, 8)
        assert_same(run("net.onnx", images), model(images), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_pruned_and_dense_members_are_exported_together():
    model = Ensemble([pruned(), scrambled("linf_dist_tiny", img_size=(6, 8), in_chans=2)]).eval()
    assert linf_plugins.export(model, "net.onnx")["bit_exact"]
    images = torch.rand(5, 2, 6, 8)
    assert_same(run("net.onnx", images), model(images))


@pytest.mark.parametrize("verifier", VERIFIERS)
@pytest.mark.parametrize("kind", [*MODELS, "dense", "hybrid"])
def test_a_verifiers_graph_has_only_its_operators_and_the_same_logits(kind, verifier):
    others = {
        "dense": lambda: scrambled("linf_dist_tiny", img_size=(6, 8), in_chans=2),
        "hybrid": lambda: pruned(head_width=5),
    }
    model = (MODELS | others)[kind]()
    graph = VERIFIERS[verifier]().build(model, (2, 6, 8))
    onnx.checker.check_model(graph, full_check=True)
    assert {node.op_type for node in graph.graph.node} <= {*OPERATORS[verifier], "Relu", "Reshape", "Tanh"}
    image = torch.rand(1, 2, 6, 8)
    tolerance = 1e-4 if kind == "hybrid" or verifier == "marabou" else 0
    assert_same(run(graph.SerializeToString(), image), model(image), rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def pruned_run(distance_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned") / "small"
    linf_plugins.prune(distance_run, output=folder)
    return folder


def test_the_metadata_turns_a_margin_into_the_certified_radius(pruned_run):
    model = linf_plugins.load_model(pruned_run)
    model.pretrained_cfg["label_names"] = ["ant", 'the "bee"', "cat"]
    linf_plugins.export(model, "net.onnx")
    metadata = onnxruntime.InferenceSession("net.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["label_names"]) == ["ant", 'the "bee"', "cat"]
    assert json.loads(metadata["input_size"]) == [1, 8, 8]
    images = toy_tensors(9, seed=2)[0]
    first, second = run("net.onnx", images).topk(2).values.T
    radius = (first - second) * float(metadata["radius_per_margin"])
    assert_same(radius, linf_plugins.certify(pruned_run, images, eps=0).radius, rtol=0, atol=1e-5)


def test_a_benchmark_has_vnn_comps_layout_and_boxes_rounded_outward(pruned_run, small_data):
    assert linf("export", pruned_run, "--vnnlib bench --limit 4 --eps 0.1 --data-dir", small_data) == 0
    instances = read_csv("bench/instances.csv")
    assert instances == [["onnx/net.onnx", f"vnnlib/image_{n}.vnnlib", "300"] for n in range(4)]
    images, labels = toy_tensors(45, seed=1)
    proof = linf_plugins.certify(pruned_run, images[:4], labels[:4], eps=0.1)
    verdicts = read_csv("bench/verdicts.csv")[1:]
    assert [row[1] for row in verdicts] == ["0", "1", "2", "3"]
    assert [row[4] for row in verdicts] == [str(each) for each in proof.certified.tolist()]

    text = Path("bench/vnnlib/image_1.vnnlib").read_text()
    lower = [Fraction(value) for value in re.findall(r"\(assert \(>= X_\d+ ([\d.]+)\)\)", text)]
    upper = [Fraction(value) for value in re.findall(r"\(assert \(<= X_\d+ ([\d.]+)\)\)", text)]
    for pixel, low, high in zip(map(Fraction, images[1].flatten().tolist()), lower, upper, strict=True):
        assert 0 <= max(0, pixel - Fraction(1, 10)) - low < 1e-6
        assert 0 <= high - min(1, pixel + Fraction(1, 10)) < 1e-6
    assert text.endswith("(assert (or\n    (and (>= Y_0 Y_1))\n    (and (>= Y_2 Y_1))\n))\n")


def test_mistakes_with_a_benchmark_leave_no_files(pruned_run, small_data, capsys):
    assert "give --onnx FILE, --vnnlib FOLDER or both" in error_of(capsys, "export", pruned_run)
    assert "give --vnnlib too" in error_of(capsys, "export", pruned_run, "--onnx net.onnx --limit 3")
    assert "overwritten" in error_of(capsys, "export", pruned_run, "--vnnlib", pruned_run)
    assert "--data-dir" in error_of(capsys, "export", pruned_run, "--onnx net.onnx --vnnlib bench")
    assert "run linf prune first" in error_of(capsys, "export linf_dist_tiny.e01_fmnist --vnnlib bench")
    with pytest.raises(linf_plugins.UsageError, match="cannot contain a SortNet layer"):
        linf_plugins.export(scrambled("linf_sortnet_tiny"), vnnlib="bench", eps=0.1)
    assert not Path("net.onnx").exists()
    assert not Path("bench").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Tensorflow parser")
@pytest.mark.parametrize("members", [1, 3])
def test_marabou_proves_the_certified_radius_and_breaks_a_larger_one(members, small_data):
    marabou = pytest.importorskip("maraboupy.Marabou")
    torch.manual_seed(1)
    model = linf_plugins.train(
        None, small_data, img_size=2, model_kwargs={"width": 6, "depth": 2}, epochs=20, batch_size=16, attacks=[]
    ).folder
    small = linf_plugins.prune(model, output="small")
    if members > 1:
        small = linf_plugins.ensemble(["small"] * members, median=True, data=small_data)
    images = torch.rand(1, 1, 2, 2)
    label = small(images).argmax(1)
    radius = float(linf_plugins.certified_radius(small, images))
    assert radius > 0.001

    def solve(eps, folder):
        linf_plugins.export(small, vnnlib=folder, data=(images, label), eps=eps, verifier="marabou")
        network = marabou.read_onnx(f"{folder}/onnx/net.onnx")
        options = marabou.createOptions(verbosity=0, timeoutInSeconds=60)
        verdict, values, _ = network.solve(
            propertyFilename=f"{folder}/vnnlib/image_0.vnnlib", options=options, verbose=False
        )
        return verdict, [values.get(variable) for variable in network.inputVars[0].flatten()]

    assert solve(0.99 * radius, "inside")[0] == "unsat"
    verdict, pixels = solve(1.0, "outside")
    assert verdict == "sat"
    counterexample = torch.tensor(pixels).view_as(images).float()
    logits = small(counterexample)[0]
    assert (counterexample - images).abs().max() > 0.99 * radius
    assert logits[label] <= logits.index_fill(0, label, -math.inf).max() + 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Tensorflow parser")
@pytest.mark.parametrize("stem", [{}, {"stem": "pooled", "downsample": 2}], ids=["pixels", "pooled"])
def test_marabou_confirms_the_certificates_of_a_wider_net(stem, small_data):
    marabou = pytest.importorskip("maraboupy.Marabou")
    run = linf_plugins.train(
        None, small_data, model_kwargs={"width": 32, **stem}, eps=0.03, epochs=15, batch_size=16, attacks=[]
    )
    linf_plugins.export(linf_plugins.prune(run.folder), vnnlib="bench", data=small_data, limit=10, verifier="marabou")
    certified = [row[0] for row in read_csv("bench/verdicts.csv") if row[4] == "True"]
    assert len(certified) >= 3
    for name in certified:
        options = marabou.createOptions(verbosity=0, timeoutInSeconds=60)
        network = marabou.read_onnx("bench/onnx/net.onnx")
        assert network.solve(propertyFilename=f"bench/{name}", options=options, verbose=False)[0] == "unsat"
