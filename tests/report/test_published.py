from pathlib import Path

import pytest
from helpers import linf

from linf_plugins import compare
from linf_plugins.report.published import published_name


def published_figures(dataset, eps, files=None):
    return compare(published=dataset, eps=eps, published_csv=files)


HEADER = "method,dataset,eps,clean,certified,source\n"


def test_only_figures_for_the_same_dataset_and_radius_are_listed():
    assert [row["certified"] for row in published_figures("Fashion-MNIST", 0.1)] == [79.23]
    assert [row["certified"] for row in published_figures("mnist", 0.1)] == [97.95, 98.14]


def test_the_dataset_is_inferred_from_its_name():
    names = ["FashionMNIST", "torch/cifar100", "cifar-10-batches-py", "Fashion-MNIST sample"]
    assert list(map(published_name, names)) == ["fashionmnist", "cifar100", "cifar10", "fashionmnist"]


def test_the_figures_are_looked_up_with_no_model(capsys):
    assert linf("compare --published") == 0
    assert {"35.42", "93.09", "79.23"} <= set(capsys.readouterr().out.split())
    assert linf("compare --published mnist --eps 0.3 --csv t.csv") == 0
    assert "93.09" in Path("t.csv").read_text()
    assert "35.42" not in Path("t.csv").read_text()
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "Ours,SVHN,8/255,,40.5,A paper\n",
        HEADER + "Ours\0,ＳＶＨＮ,８／２５５,,４０．５,A paper\n",
        "\ufeffMethod; Dataset; Epsilon; Clean (%); Certified (%); "
        "Source;\r\n\r\nOurs ;svhn;0,031;n/a;40,5 %;A paper;\r\n;;;;;\r\n",
        "Results, 2026\n\nsource\tcertified\tnotes\teps\tdataset\tmodel\nA paper\t40.5\tgood\t0.0314\tSVHN\tOurs",
    ],
)
def test_files_from_spreadsheets_are_read(tmp_path, text):
    (path := tmp_path / "own.csv").write_bytes(text.encode())
    (row,) = published_figures("svhn", 8 / 255, [path])
    assert (row["model"], row["certified"], row["source"], "clean" in row) == ("Ours", 40.5, "A paper", False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "Ours,svhn,8,,40,A paper", "line 2: eps is '8'"),
        (HEADER + "Ours,svhn,0.1,,0.4,A paper", "look like fractions"),
        (HEADER + "Ours,svhn,0.1,,forty,A paper", "certified is 'forty'"),
        (HEADER + "Ours,svhn,0.1,,40,", "source is empty"),
        (HEADER + "Ours,svhn,0.1,,40,5,A paper", "more cells"),
        (HEADER + "Ours,svhm,0.1,,40,A paper", "no row for the dataset svhn"),
        ("a,b\n1,2", "no header"),
        (HEADER + "Müller,svhn,0.1,,40,A paper", "UTF-8"),
        pytest.param("x" * 2**21, "1 MiB", id="large"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, content, message):
    (path := tmp_path / "own.csv").write_text(content, "cp1252")
    with pytest.raises(ValueError, match=f"own.csv.*{message}"):
        published_figures("svhn", 0.1, [path])


def test_the_icml_figures_are_attributed_to_the_hybrid_nets():
    certified = {row["model"]: row["certified"] for row in published_figures("cifar10", 8 / 255)}
    assert (certified["ℓ∞-dist net with MLP head"], certified["ℓ∞-dist net"]) == (35.42, 33.30)
    for dataset, eps in (("mnist", 0.3), ("fashion-mnist", 0.1), ("tiny-imagenet", 1 / 255)):
        assert "ℓ∞-dist net" not in [row["model"] for row in published_figures(dataset, eps)]


@pytest.mark.parametrize(
    ("dataset", "eps", "certified", "source"),
    [
        ("mnist", 0.3, 94.02, "Lyu et al., CVPR 2021"),
        ("cifar10", 8 / 255, 41.78, "arXiv 2305.10388"),
        ("tiny-imagenet", 1 / 255, 30.67, "tuned on the test set"),
    ],
)
def test_the_best_figure_names_its_source(dataset, eps, certified, source):
    best = max(published_figures(dataset, eps), key=lambda row: row["certified"])
    assert best["certified"] == certified
    assert source in best["source"]
