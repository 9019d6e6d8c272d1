"""No figure is reported on examples that a model was trained on, unless the training split is requested."""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import splits, toy_images, toy_tensors, write_folders
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import linf_plugins
from linf_plugins import UsageError
from linf_plugins.data import (
    DataConfig,
    SplitConfig,
    eval_batches,
    evaluation_split,
    hashing,
    open_data,
    record_training,
    training_fingerprint,
    training_splits,
)

CLASSES = ("ant", "bee", "cat")
RELEASE = Path(__file__).parents[1] / "release/5799e15"
GREY = {"input_size": (1, 8, 8), "crop_pct": 1.0, "interpolation": "bilinear"}
pytestmark = pytest.mark.filterwarnings("ignore:.* are left out")
QUICK = {"attacks": "none", "workers": 0}
TINY = {"epochs": 1, "batch_size": 32, "model_kwargs": {"width": 8, "depth": 2}, **QUICK}


def contents(split):
    """Return the pixels of each example, which identify it whatever its name or form."""
    batches = eval_batches(split, GREY, 64)
    return [(255 * image).round().byte().numpy().tobytes() for images, _ in batches for image in images]


def pretend_to_train(data, record=None, val_data=None, **settings):
    """Return the examples that a run would train and validate on, and its training record."""
    train, held_out = training_splits(SplitConfig(**settings), data, val_data)
    held_out, record = record_training(train, held_out, record, "the model")
    return set(contents(train)), set(contents(held_out)), json.loads(json.dumps(record))


def chosen_for_evaluation(data, record, split=None):
    return evaluation_split(open_data(data, DataConfig()), split, record, "the model")


def scored_files(model, data=None, **settings):
    linf_plugins.evaluate(model, data, per_image="scored.csv", **QUICK, **settings)
    return {Path(row["file"]).name for row in csv.DictReader(Path("scored.csv").read_text("utf-8").splitlines())}


class Editor:
    """Applies random edits to a folder of class folders."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.folder = write_folders(Path("data"), count=90, seed=seed)
        self.unused = list(zip(*toy_images(400, seed=1000 + seed), strict=True))

    def some_files(self, most):
        return self.random.sample(sorted(self.folder.glob("*/*.png")), self.random.randint(1, most))

    def new_name(self):
        return f"{self.random.getrandbits(40)}.png"

    def add(self):
        for _ in range(self.random.randint(1, 20)):
            pixels, label = self.unused.pop()
            Image.fromarray(pixels).save(self.folder / CLASSES[label] / self.new_name())

    def remove(self):
        for file in self.some_files(10):
            file.unlink()

    def duplicate(self):
        for file in self.some_files(10):
            shutil.copy(file, file.with_name(self.new_name()))

    def relabel(self):
        for file in self.some_files(10):
            file.rename(self.folder / self.random.choice(CLASSES) / self.new_name())

    def copy(self):
        self.folder = Path(shutil.copytree(self.folder, f"copy-{self.random.getrandbits(40)}"))

    def edit(self):
        self.random.choice([self.add, self.remove, self.duplicate, self.relabel, self.copy])()


@pytest.mark.parametrize("method", ["pixels", "files"])
@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_edits_selects_a_training_example(seed, method, monkeypatch):
    if method == "files":
        monkeypatch.setattr(hashing, "_MAX_DECODED_EXAMPLES", 10)
    editor = Editor(seed)
    trained, _, record = pretend_to_train(editor.folder)
    assert record[0]["method"] == method
    for _ in range(8):
        editor.edit()
        step = editor.random.choice(["evaluate", "fine-tune", "ensemble"])
        if step != "evaluate":
            more, validated, new = pretend_to_train(editor.folder, record if step == "fine-tune" else None)
            trained |= more
            record = new if step == "fine-tune" else record + new
            assert step == "ensemble" or trained.isdisjoint(validated)
        scored = contents(chosen_for_evaluation(editor.folder, record))
        assert scored
        assert trained.isdisjoint(scored)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_no_sequence_of_commands_reports_a_training_example(seed):
    editor = Editor(seed)
    run = linf_plugins.train(None, editor.folder, **TINY).folder
    model = run
    trained = set(contents(splits(editor.folder)[0]))
    for step in [*editor.random.sample(["fine-tune", "evaluate"], 2), "ensemble", "evaluate"]:
        editor.edit()
        editor.edit()
        if step == "fine-tune":
            run = linf_plugins.train(run, editor.folder, epochs=1, batch_size=32, **QUICK).folder
            model = run
        elif step == "ensemble":
            other = linf_plugins.train(None, editor.folder, holdout=0.2, **TINY).folder
            model = linf_plugins.ensemble([other, run])
        if step != "evaluate":
            trained |= set(contents(splits(editor.folder, holdout=0.2 if step == "ensemble" else 0)[0]))
        linf_plugins.evaluate(model, editor.folder, per_image="scored.csv", **QUICK)
        rows = list(csv.DictReader(Path("scored.csv").read_text("utf-8").splitlines()))
        assert rows
        assert trained.isdisjoint(Image.open(row["file"]).tobytes() for row in rows)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run on class folders with no splits, its data, and the names of the files that it held out."""
    root = tmp_path_factory.mktemp("holdout")
    data = write_folders(root / "data", count=120)
    held_out = splits(data)[1]
    names = {Path(held_out.items.files[position]).name for position in held_out.positions()}
    return linf_plugins.train(None, data, output=root, **TINY), data, names


@pytest.fixture
def own_data(original):
    """The run's data folder, which is restored after the test."""
    data = original[1]
    backup = shutil.copytree(data, "backup")
    yield data
    shutil.rmtree(data)
    shutil.copytree(backup, data)


def test_adding_or_removing_an_image_keeps_the_holdout(original, own_data):
    run, _, held_out = original
    assert run.results["images"] == len(held_out) == 12
    next(file for file in sorted(own_data.glob("ant/*")) if file.name not in held_out).unlink()
    assert scored_files(run.folder) == held_out
    Image.fromarray(toy_images(1, seed=5)[0][0]).save(own_data / "bee/0-new.png")
    assert scored_files(run.folder) - {"0-new.png"} == held_out


def test_a_run_whose_images_were_all_edited_is_refused(original, own_data):
    for file in own_data.glob("*/*.png"):
        Image.open(file).resize((9, 9)).save(file)
    with pytest.raises(UsageError, match="edited or replaced"):
        linf_plugins.evaluate(original[0].folder, **QUICK)
    with pytest.raises(UsageError, match="edited or replaced"):
        linf_plugins.evaluate(original[0].model, own_data, **QUICK)


@pytest.mark.filterwarnings("ignore:.*does not list")
@pytest.mark.parametrize("dropped", CLASSES)
def test_a_class_map_that_drops_a_class_keeps_the_holdout(original, dropped):
    run, data, held_out = original
    Path("map.txt").write_text("\n".join(name for name in CLASSES if name != dropped))
    expected = {name for name in held_out if not (data / dropped / name).exists()}
    assert scored_files(run.folder, class_map="map.txt") == expected


@pytest.mark.parametrize("route", ["run", "checkpoint", "renamed weights", "module"])
def test_every_form_of_the_model_is_evaluated_on_the_holdout(original, route):
    run, data, held_out = original
    model = {
        "run": run.folder,
        "checkpoint": run.folder / "model_best.pth.tar",
        "renamed weights": shutil.copy(run.folder / "model.safetensors", "renamed.safetensors"),
        "module": run.model,
    }[route]
    assert scored_files(model, data) == held_out
    assert scored_files(model, shutil.copytree(data, "copy")) == held_out


def test_a_median_is_evaluated_on_its_members_holdout(original):
    run, data, held_out = original
    linf_plugins.ensemble([run.folder] * 3, "median", median=True)
    assert scored_files("median", data) == held_out


def test_fresh_data_is_evaluated_whole(original):
    results = linf_plugins.evaluate(original[0].folder, write_folders(Path("data"), count=120, seed=1), **QUICK)
    assert results["images"] == 120
    assert results["split"] == "whole"


def test_the_training_split_can_be_requested(original):
    run, data, held_out = original
    assert scored_files(run.folder, data, split="train") == {file.name for file in data.glob("*/*")} - held_out


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_shared_file_holds_no_examples_hash(original, name):
    run, data, _ = original
    content = (run.folder / name).read_bytes()
    assert b"groups" in content
    for value in hashing.hash_examples(splits(data)[0], "pixels").tolist():
        assert str(value).encode() not in content
        assert f"{value:x}".encode() not in content


def test_one_or_two_training_examples_cannot_be_looked_up():
    images, labels = toy_tensors(60)
    fresh, fresh_labels = toy_tensors(20, seed=1)
    *_, record = pretend_to_train((images, labels))
    shutil.rmtree("cache")  # whoever receives the record does not have the cache folder
    for n in range(0, 60, 2):
        probe = (torch.cat([fresh, images[n : n + 2]]), torch.cat([fresh_labels, labels[n : n + 2]]))
        assert len(chosen_for_evaluation(probe, record)) == 22


@pytest.mark.parametrize("count", [1, 2, 40])
def test_scattered_training_examples_are_recognised_where_the_model_was_trained(count):
    rows = torch.rand(5000, 4)
    labels = torch.arange(5000) % 2
    train, _ = training_splits(SplitConfig(), (rows, labels))
    chosen = np.random.default_rng(0).choice(train.positions(), count, replace=False)
    with pytest.raises(UsageError, match="--split train"):
        chosen_for_evaluation((rows[chosen], labels[chosen]), train.record)
    mixed = torch.cat([torch.rand(30, 4), rows[chosen]]), torch.cat([labels[:30], labels[chosen]])
    assert chosen_for_evaluation(mixed, train.record).positions().tolist() == list(range(30))


def test_the_holdout_cells_do_not_show_which_are_occupied():
    """Examples that were never in the dataset fall into held-out cells as often as its own examples do."""
    images, labels = toy_tensors(300)
    fresh, fresh_labels = toy_tensors(2000, seed=1)
    *_, record = pretend_to_train((images, labels))
    selected = chosen_for_evaluation((torch.cat([images, fresh]), torch.cat([labels, fresh_labels])), record)
    assert (selected.positions() >= 300).sum() / 2000 == pytest.approx(0.1, abs=0.04)


class Jittered(Dataset):
    """A user's dataset that augments inside `__getitem__`."""

    def __init__(self, seed, generator=None):
        self.images, self.labels = toy_tensors(60, seed=seed)
        self.generator = generator

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] * torch.rand((), generator=self.generator), self.labels[index]


def other_forms(folder):
    images, labels = toy_tensors(90)
    tensors = TensorDataset(images, labels)
    shuffled = torch.randperm(90)
    grey = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    return {
        "floats": (images[shuffled], labels[shuffled]),
        "bytes": toy_images(90),
        "image folder": ImageFolder(folder, grey),
        "loader": DataLoader(
            Subset(tensors, range(90)), 16, collate_fn=lambda items: torch.utils.data.default_collate(items)
        ),
        "list": list(DataLoader(tensors, 16)),
        "generator": iter(DataLoader(tensors, 16)),
    }


@pytest.mark.parametrize("form", ["floats", "bytes", "image folder", "loader", "list", "generator"])
def test_a_folder_is_recognised_in_any_other_form(form):
    folder = write_folders(Path("data"), count=90)
    _, held_out, record = pretend_to_train(folder)
    assert set(contents(chosen_for_evaluation(other_forms(folder)[form], record))) == held_out


def test_a_table_is_recognised_with_its_columns_reordered():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame(np.random.default_rng(0).random((60, 3)), columns=["a", "b", "c"]).assign(
        label=[0, 1] * 30
    )
    train, held_out = training_splits(SplitConfig(), table)
    selected = chosen_for_evaluation(table[["c", "label", "a", "b"]], train.record)
    assert selected.positions().tolist() == held_out.positions().tolist()


@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global generator", "own generator"])
def test_a_randomly_augmented_dataset_keeps_its_holdout(generator):
    train, held_out = training_splits(SplitConfig(), Jittered(0, generator))
    assert (
        chosen_for_evaluation(Jittered(0, generator), train.record).positions().tolist()
        == held_out.positions().tolist()
    )


def test_a_dataset_is_recognised_with_another_transform():
    folder = write_folders(Path("data"), count=60)
    train, held_out = training_splits(SplitConfig(), ImageFolder(folder, transforms.RandomRotation(30)))
    assert (
        chosen_for_evaluation(ImageFolder(folder), train.record).positions().tolist() == held_out.positions().tolist()
    )


class Transformed(Dataset):
    """A user's dataset of floats from 0 to 255, which may cache what its transform returns."""

    def __init__(self, transform, caches=False):
        self.images, self.labels = toy_tensors(60)
        self.transform = transform
        self.cache = {} if caches else None

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        cache = {} if self.cache is None else self.cache
        if index not in cache:
            cache[index] = self.transform(255 * self.images[index])
        return cache[index], self.labels[index]


def test_a_users_dataset_is_recognised_with_another_transform():
    train, held_out = training_splits(SplitConfig(), Transformed(lambda image: image.flip(2).div_(255)))
    selected = chosen_for_evaluation(Transformed(lambda image: image / 255), train.record)
    assert selected.positions().tolist() == held_out.positions().tolist()


def test_hashing_leaves_a_datasets_cache_correct():
    dataset = Transformed(lambda image: image / 255, caches=True)
    train, held_out = training_splits(SplitConfig(), dataset)
    assert all(image.max() <= 1 for image in dataset.cache.values())
    assert chosen_for_evaluation(dataset, train.record).positions().tolist() == held_out.positions().tolist()


@pytest.mark.parametrize("part", ["start", "middle", "one class", "a random quarter"])
def test_a_small_part_of_a_large_training_set_is_refused(part):
    rows = torch.rand(20_000, 4)
    labels = torch.arange(20_000) % 100
    train, _ = training_splits(SplitConfig(), (rows, labels), (torch.rand(10, 4), labels[:10]))
    indices = {
        "start": torch.arange(10),
        "middle": torch.arange(9000, 10_000),
        "one class": torch.where(labels == 7)[0],
        "a random quarter": torch.randperm(20_000)[:5000],
    }[part]
    shutil.rmtree("cache")  # the record alone must be enough
    with pytest.raises(UsageError, match="--split train"):
        chosen_for_evaluation((rows[indices], labels[indices]), train.record)


def test_a_training_subset_is_recognised_alone_and_within_its_dataset():
    images, labels = toy_tensors(3000)
    train, held_out = training_splits(SplitConfig(train_subset=10), (images, labels))
    assert len(chosen_for_evaluation((images, labels), train.record)) == len(held_out)
    with pytest.raises(UsageError, match="--split train"):
        chosen_for_evaluation((images[train.positions()], labels[train.positions()]), train.record)


def test_copies_of_test_images_are_not_trained_on():
    write_folders(Path("data/train"), count=60)
    write_folders(Path("data/val"), count=9, seed=1)
    write_folders(Path("data/test"), count=9)
    with pytest.warns(UserWarning, match="9 training example"):
        trained, _, record = pretend_to_train("data")
    scored = contents(chosen_for_evaluation("data", record))
    assert len(scored) == 9
    assert trained.isdisjoint(scored)


@pytest.mark.parametrize("edit", ["copy", "move", "add"])
def test_one_image_that_joins_the_test_split_later_is_not_scored_if_it_was_trained_on(edit):
    write_folders(Path("data/train"), count=60)
    write_folders(Path("data/test"), count=9, seed=1)
    *_, record = pretend_to_train("data")
    source = write_folders(Path("new"), seed=2) if edit == "add" else Path("data/train")
    (shutil.move if edit == "move" else shutil.copy)(source / "ant/3.png", "data/test/ant/more.png")
    assert len(chosen_for_evaluation("data", record)) == 9 + (edit == "add")
    shutil.rmtree("cache")
    if edit == "move":
        with pytest.raises(UsageError, match="was trained on examples in data/test"):
            chosen_for_evaluation("data", record)
    else:
        assert len(chosen_for_evaluation("data", record)) == {"copy": 9, "add": 10}[edit]


def test_validating_on_the_training_data_is_labelled_as_such():
    data = toy_tensors(30)
    assert training_splits(SplitConfig(), data, data)[1].role == "train"


def test_fine_tuning_cannot_hold_out_what_the_model_was_trained_on():
    data = toy_tensors(60)
    *_, record = pretend_to_train(data, val_data=toy_tensors(9, seed=1))
    with pytest.raises(UsageError, match="--val-data-dir"):
        pretend_to_train(data, record)


@pytest.mark.parametrize("seed", range(10))
def test_the_holdout_is_stratified(seed):
    rows = np.random.default_rng(seed).random((120, 4))
    _, held_out = training_splits(SplitConfig(), (rows, np.arange(120) < 7))
    assert np.bincount(held_out.labels()).tolist() == [11, 1]


def test_copies_of_an_example_stay_on_one_side():
    images, labels = toy_tensors(40)
    trained, held_out, _ = pretend_to_train((images.repeat(3, 1, 1, 1), labels.repeat(3)))
    assert len(held_out) == 4
    assert trained.isdisjoint(held_out)


def test_the_fingerprint_tells_two_datasets_with_equal_labels_apart():
    first, again, other = (training_splits(SplitConfig(), Jittered(seed))[0] for seed in (0, 0, 1))
    assert training_fingerprint(first.record) == training_fingerprint(again.record)
    assert training_fingerprint(first.record) != training_fingerprint(other.record)


@pytest.mark.parametrize(
    "damage",
    [
        {"groups": "?"},
        {"cell_bits": 60},
        {"buckets": 0},
        {"holdout": "AAAA"},
        {"new": 1},
        {"signature": 1},
        {"signature": {"size": 30, "bits": {"0": "2"}}},
    ],
)
def test_a_damaged_record_is_refused(damage):
    data = toy_tensors(30)
    *_, record = pretend_to_train(data)
    with pytest.raises(UsageError, match="training record of the model is damaged"):
        chosen_for_evaluation(data, [record[0] | damage])


def test_a_released_run_keeps_its_holdout_on_a_copy_and_refuses_changed_data():
    run = RELEASE / "models/named"
    data = write_folders(Path("data"), ("cat", "ant", "bee"), count=96)
    then = {
        Path(row["file"]).name for row in csv.DictReader((RELEASE / "held-out.csv").read_text("utf-8").splitlines())
    }
    assert scored_files(run, shutil.copytree(data, "copy")) == then
    assert scored_files(run / "model.safetensors", data) == then
    with pytest.raises(UsageError, match="--holdout-by position"):
        linf_plugins.train(run, data, epochs=1, **QUICK)
    (data / "cat/0.png").unlink()
    with pytest.raises(UsageError, match="has changed since"):
        linf_plugins.evaluate(run, **QUICK)


class Noisy(Dataset):
    """A user's dataset that adds noise inside `__getitem__`."""

    def __init__(self, std, generator=None):
        self.images, self.labels = toy_tensors(300)
        self.std = std
        self.generator = generator

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = self.std * torch.randn(1, 8, 8, generator=self.generator)
        return (self.images[index] + noise).clamp(0, 1), self.labels[index]


@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global generator", "own generator"])
def test_a_dataset_without_its_augmentation_is_not_new(generator):
    record = training_splits(SplitConfig(), Noisy(0.01, generator))[0].record
    with pytest.raises(UsageError, match="were edited"):
        chosen_for_evaluation(Noisy(0), record)
    assert chosen_for_evaluation(Noisy(0), record, "train").role == "train"
    assert len(chosen_for_evaluation(toy_tensors(300, seed=1), record)) == 300


@pytest.mark.parametrize("indices", [range(100), range(190, 300, 7)])
def test_validation_data_cannot_be_training_data_without_its_augmentation(indices):
    train = Subset(Noisy(0.01), range(200))
    with pytest.raises(UsageError, match="edited copies of training examples"):
        training_splits(SplitConfig(), train, Subset(Noisy(0), indices))
    assert len(training_splits(SplitConfig(), train, Subset(Noisy(0), range(200, 300)))[1]) == 100


@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global generator", "own generator"])
def test_repeats_of_an_augmented_dataset_stay_on_one_side(generator):
    train, held_out = training_splits(SplitConfig(), ConcatDataset([Noisy(0.01, generator)] * 3))
    assert len(held_out) == 90
    assert set(train.positions() % 300).isdisjoint(held_out.positions() % 300)


@pytest.mark.parametrize("edit", ["6 decimals", "one column", "half of the rows", "other units"])
def test_an_edited_table_is_refused(edit):
    rows = np.random.default_rng(0).normal(size=(300, 30))
    labels = rows[:, 0] > 0
    record = training_splits(SplitConfig(), (rows, labels))[0].record
    edited = {
        "6 decimals": rows.round(6),
        "one column": np.column_stack([rows[:, :-1], rows[:, -1].round(3)]),
        "half of the rows": np.where(rows[:, 1:2] > 0, rows, rows.round(2)),
        "other units": rows * np.arange(1, 31),
    }[edit]
    with pytest.raises(UsageError, match="were edited"):
        chosen_for_evaluation((edited, labels), record)


def new_table(kind, seed):
    generator = np.random.default_rng(seed)
    rows = generator.normal(size=(240, 2))
    steps = np.arange(240)[:, None]
    labels = np.arange(240) // 120 if seed % 4 < 2 else np.arange(240) % 2
    tables = {
        "independent": rows + 5 * labels[:, None],
        "sorted by one column": rows[rows[:, 0].argsort()],
        "sorted by all columns": np.sort(rows, axis=0),
        "sorted in groups": np.sort(rows.reshape(-1, 40, 2), axis=1).reshape(-1, 2),
        "seasonal": np.sin(steps / 30) + rows / 1000,
        "periodic": np.sin(steps % 14 * 100) + rows / 100,
        "smooth": rows.cumsum(0).cumsum(0),
    }
    return tables[kind], labels


@pytest.mark.parametrize(
    "kind",
    [
        "independent",
        "sorted by one column",
        "sorted by all columns",
        "sorted in groups",
        "seasonal",
        "periodic",
        "smooth",
    ],
)
def test_new_data_in_the_same_order_is_evaluated_whole(kind):
    for seed in range(0, 8, 2):
        record = training_splits(SplitConfig(), new_table(kind, seed))[0].record
        assert len(chosen_for_evaluation(new_table(kind, seed + 1), record)) == 240


def test_a_record_without_a_signature_still_selects_the_holdout():
    data = toy_tensors(60)
    _, held_out, record = pretend_to_train(data)
    earlier = [{key: value for key, value in record[0].items() if key != "signature"}]
    assert set(contents(chosen_for_evaluation(data, earlier))) == held_out
    assert training_fingerprint(earlier) == training_fingerprint(record)
