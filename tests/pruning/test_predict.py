import csv
from pathlib import Path

import pytest
import torch
from helpers import error_of, linf, scrambled, toy_images
from PIL import Image

import linf_plugins
from linf_plugins.utils.class_names import CLASS_NAMES

MODEL = "linf_dist_tiny.e01_fmnist"


@pytest.fixture
def photos():
    """Write three images, one of them in a subfolder, and return them in the order of their paths."""
    pixels = toy_images(3, side=28)[0]
    Path("photos/more").mkdir(parents=True)
    for name, image in zip(("2.png", "10.png", "more/a.png"), pixels, strict=True):
        Image.fromarray(image).save(f"photos/{name}")
    Path("photos/notes.txt").write_text("not an image")
    return torch.from_numpy(pixels)[:, None] / 255


def test_each_image_gets_its_class_name_and_certified_radius(photos):
    results = linf_plugins.predict(MODEL, "photos", batch_size=2)
    model = linf_plugins.load_model(MODEL)
    assert [result["file"] for result in results] == ["photos/2.png", "photos/10.png", "photos/more/a.png"]
    names = [CLASS_NAMES["fashion-mnist"][label] for label in model(photos).argmax(1)]
    assert [result["prediction"] for result in results] == names
    radii = linf_plugins.certified_radius(model, photos).tolist()
    assert [result["radius"] for result in results] == pytest.approx(radii, abs=1e-4)


def test_the_printed_radius_is_rounded_down(photos, capsys):
    assert linf("predict", MODEL, "photos") == 0
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if ".png" in line]
    for shown, result in zip(printed, linf_plugins.predict(MODEL, "photos"), strict=True):
        assert 0 <= result["radius"] - shown < 1e-4


def test_file_names_stay_text_in_the_csv(photos):
    Image.new("RGB", (40, 30), "red").save("=cmd.png")
    assert linf("predict", MODEL, "=cmd.png photos/2.png --csv out.csv") == 0
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["file", "prediction", "radius"]
    assert [row["file"] for row in rows] == ["'=cmd.png", "photos/2.png"]


def test_a_model_without_certificates_has_no_radius(photos, vit_run):
    (result,) = linf_plugins.predict(vit_run, Path("photos/2.png"))
    assert result["radius"] is None
    assert result["prediction"] in ("0", "1", "2")


def test_mistakes_are_refused(photos, capsys):
    Path("empty").mkdir()
    assert "does not exist" in error_of(capsys, "predict", MODEL, "missing.png")
    assert "contains no images" in error_of(capsys, "predict", MODEL, "empty")
    assert "cannot be read as an image" in error_of(capsys, "predict", MODEL, "photos/notes.txt")
    assert "would be overwritten" in error_of(capsys, "predict", MODEL, "photos --csv photos/2.png")
    with pytest.raises(linf_plugins.UsageError, match="use certify"):
        linf_plugins.predict(MODEL, photos)
    with pytest.raises(linf_plugins.UsageError, match="tabular input"):
        linf_plugins.predict(scrambled("linf_dist_tiny", in_features=3), "photos")


def test_an_image_is_not_overwritten_when_the_csv_name_is_forgotten(photos, capsys):
    content = Path("photos/2.png").read_bytes()
    assert "not a CSV file" in error_of(capsys, "predict", MODEL, "--csv photos/2.png photos/10.png")
    assert Path("photos/2.png").read_bytes() == content


def test_a_12_bit_image_is_refused_even_beside_brighter_ones(photos, capsys):
    Image.fromarray(16 * toy_images(1, side=28)[0][0].astype("uint16")).save("photos/scan.png")
    assert "photos/scan.png has 16-bit pixels" in error_of(capsys, "predict", MODEL, "photos")
