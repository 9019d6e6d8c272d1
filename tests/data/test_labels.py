"""A label is what the dataset yields, and two different names are never one class."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import error_of, evaluation_split, splits, toy_tensors, write_folders
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, WeightedRandomSampler, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder
from tqdm import tqdm

import linf_plugins
from linf_plugins import UsageError
from linf_plugins.data import Split, SplitConfig, eval_batches, match_classes, match_names, training_splits

GREY = {"input_size": (1, 8, 8), "crop_pct": 1.0, "interpolation": "bilinear"}
TO_GREY = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
QUICK = {"attacks": "none", "workers": 0}


def class_of_each_example(data):
    """Return the name of each example's class, as a model with another class order would see it."""
    names = ["cat", "bee", "ant"]
    split = match_classes(evaluation_split(data), names, 3, "net")
    return [names[label] for _, labels in eval_batches(split, GREY, 5) for label in labels]


def folders_of(dataset):
    return [Path(file).parent.name for file, _ in dataset.samples]


def test_filtered_samples_keep_their_labels():
    dataset = ImageFolder(write_folders(Path("data")), TO_GREY)
    dataset.samples = dataset.samples[3:]
    assert class_of_each_example(dataset) == folders_of(dataset)
    assert evaluation_split(dataset).labels().tolist() == [label for _, label in dataset]


def test_renumbered_samples_lose_their_stale_names():
    dataset = ImageFolder(write_folders(Path("data")), TO_GREY)
    dataset.samples = [(file, label - 1) for file, label in dataset.samples if label]
    assert evaluation_split(dataset).names is None


def test_a_concatenation_is_matched_by_name():
    first = ImageFolder(write_folders(Path("first"), ("bee", "cat")), TO_GREY)
    second = ImageFolder(write_folders(Path("second"), ("ant", "cat")), TO_GREY)
    both = ConcatDataset([first, Subset(second, range(3, 12))])
    assert class_of_each_example(both) == folders_of(first) + folders_of(second)[3:]
    with pytest.raises(UsageError, match="number their classes differently"):
        evaluation_split(DataLoader(both, 4, collate_fn=lambda items: default_collate(items)))


@pytest.mark.parametrize(
    "options", [{"sampler": range(9)}, {"collate_fn": lambda items: default_collate(items)}], ids=["sampler", "collate"]
)
def test_a_subset_behind_a_loader_keeps_its_names(options):
    dataset = ImageFolder(write_folders(Path("data")), TO_GREY)
    loader = DataLoader(Subset(ConcatDataset([dataset, dataset]), range(3, 12)), 4, **options)
    assert class_of_each_example(loader) == folders_of(dataset)[3:]


class Wrapper(Dataset):
    def __init__(self, base, start=0, relabel=int):
        self.base = base
        self.start = start
        self.relabel = relabel

    def __len__(self):
        return len(self.base) - self.start

    def __getitem__(self, index):
        image, label = self.base[self.start + index]
        return image, self.relabel(label)


class Relabelled:
    def __init__(self, loader, numbers):
        self.loader = loader
        self.numbers = torch.tensor(numbers)

    def __iter__(self):
        return ((images, self.numbers[labels]) for images, labels in self.loader)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: Wrapper(dataset, 3),
        lambda dataset: Wrapper(Wrapper(Subset(dataset, range(3, 12)))),
        lambda dataset: ConcatDataset([Wrapper(dataset, 3)]),
        lambda dataset: DataLoader(Wrapper(dataset), 4, sampler=range(3, 12)),
        lambda dataset: Wrapper(dataset, 3, relabel=[2, 0].__getitem__),
        lambda dataset: tqdm(DataLoader(dataset, 4, sampler=range(3, 12))),
        lambda dataset: tqdm(Relabelled(DataLoader(Wrapper(dataset, 3), 4), [0, 1]), disable=True),
        lambda dataset: Relabelled(DataLoader(Wrapper(dataset, 3), 4), [2, 0]),
    ],
    ids=["offset", "nested", "concatenated", "loader", "renumbered", "tqdm", "nested loader", "renumbered loader"],
)
def test_a_wrapped_dataset_that_lacks_a_class_is_matched_by_name(wrap):
    dataset = ImageFolder(write_folders(Path("data"), ("ant", "cat")), TO_GREY)
    assert class_of_each_example(wrap(dataset)) == folders_of(dataset)[3:]


def test_a_wrapped_dataset_that_lacks_a_class_is_refused_by_a_model_without_names():
    dataset = ImageFolder(write_folders(Path("data"), ("ant", "cat")), TO_GREY)
    with pytest.raises(UsageError, match="does not name its 3 classes"):
        match_classes(evaluation_split(Wrapper(dataset)), None, 3, "net")


def test_wrapped_validation_data_is_matched_to_wrapped_training_data():
    train = ImageFolder(write_folders(Path("train")), TO_GREY)
    validation = ImageFolder(write_folders(Path("val"), ("ant", "cat"), seed=1), TO_GREY)
    _, split = training_splits(SplitConfig(), Wrapper(train), Wrapper(validation))
    assert set(split.labels().tolist()) == {0, 2}


def test_a_weighted_sampler_keeps_the_names():
    dataset = ImageFolder(write_folders(Path("data")), TO_GREY)
    sampler = WeightedRandomSampler([1.0] * 4 + [0.0] * 8, 6)
    assert class_of_each_example(DataLoader(Subset(dataset, range(12)), 4, sampler=sampler)) == ["ant"] * 6


def matched_labels(data, names, count):
    return match_classes(evaluation_split(data), names, count, "net").labels().tolist()


@pytest.mark.parametrize("labels", [[1, 2, 3], [0, 1, 2]], ids=["names", "indices"])
def test_integer_labels_match_classes_that_count_from_one(labels):
    assert matched_labels((torch.rand(3, 4), labels), ["1", "2", "3"], 3) == [0, 1, 2]


@pytest.mark.parametrize(("labels", "names"), [([1, 2], ["1", "2", "3"]), ([0, 1, 2], ["1", "10", "2"])])
def test_integer_labels_that_can_be_read_in_two_ways_are_refused(labels, names):
    with pytest.raises(UsageError, match="either those numbers or their indices"):
        matched_labels((torch.rand(len(labels), 4), labels), names, 3)


@pytest.mark.parametrize("read", [Path, ImageFolder])
@pytest.mark.parametrize(("count", "expected"), [(3, [0, 1, 2]), (4, [1, 2, 3])])
def test_folders_that_count_from_one_match_a_model_without_names(read, count, expected):
    assert matched_labels(read(write_folders(Path("data"), "123", count=3)), None, count) == expected


def test_a_wrapped_image_folder_of_numbers_matches_its_own_names():
    dataset = ImageFolder(write_folders(Path("data"), list(map(str, range(12)))), TO_GREY)
    assert matched_labels(Wrapper(dataset), dataset.classes, 12) == dataset.targets


@pytest.mark.slow
def test_a_run_uses_its_own_names_when_its_class_map_changes():
    write_folders(Path("data/train"), count=96)
    write_folders(Path("data/val"), count=30, seed=1)
    Path("map.txt").write_text("cat\nant\nbee\n")
    settings = {"epochs": 10, "batch_size": 16, "model_kwargs": {"width": 64}, **QUICK}
    run = linf_plugins.train(None, "data", class_map="map.txt", **settings)
    Path("map.txt").write_text("ant\nbee\ncat\n")
    assert linf_plugins.evaluate(run.folder, **QUICK)["clean"] == run.results["clean"] > 90
    assert linf_plugins.evaluate(run.folder, "data", **QUICK)["clean"] == run.results["clean"]
    with pytest.raises(UsageError, match="makes 'ant' class 0, but it is class 1"):
        linf_plugins.evaluate(run.folder, class_map=shutil.copy("map.txt", "other.txt"), **QUICK)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("HER2+", "HER2-"),
        ("HER2-", "HER2"),
        ("C++", "C#"),
        ("-1", "1"),
        ("1.5 mg", "15 mg"),
        ("1.5 mg", "5 mg"),
        ("1_11", "11_1"),
        ("<50K", ">50K"),
        ("1_star", "5_star"),
        ("A+B", "A-B"),
        ("temp_-5", "temp_5"),
        ("कि", "का"),
    ],
)
def test_different_names_do_not_match(first, second):
    assert match_names([first], [second]) == [None]
    assert match_names([second], [first]) == [None]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("T-shirt/top", "t_shirt_top"),
        ("her2+", "HER2+"),
        ("class-1", "Class 1"),
        ("03_dress", "Dress"),
        ("é", "e\u0301"),
    ],
)
def test_spellings_of_one_name_match(first, second):
    assert match_names([first], ["other", second]) == [1]
    assert match_names([second], ["other", first]) == [1]


def test_a_sign_is_not_matched_to_its_opposite():
    with pytest.raises(UsageError, match="'HER2-'.* is not a class of net"):
        match_classes(Split([], ["HER2-", "normal"], is_numbered=False), ["HER2+", "normal"], 2, "net")


def test_spellings_of_one_text_label_are_refused():
    with pytest.raises(UsageError, match="'Yes', 'yes', 'yes '"):
        linf_plugins.train(None, (torch.rand(40, 4), ["yes", "yes ", "Yes", "no"] * 10))


def test_single_letters_may_differ_by_case():
    assert evaluation_split((torch.rand(4, 4), ["a", "A", "b", "B"])).names == ["A", "a", "B", "b"]


@pytest.mark.parametrize("folders", [("training_set", "test_set"), ("seg_train", "seg_test"), ("fold1", "fold2")])
def test_splits_are_not_taken_for_classes(folders, capsys):
    for seed, name in enumerate(folders):
        write_folders(Path("data", name), count=30, seed=seed)
    assert "--train-split" in error_of(capsys, "train --data-dir data")
    train, held_out = splits("data", train_split=folders[0], val_split=folders[1])
    assert train.names == held_out.names == ["ant", "bee", "cat"]


def test_a_class_map_confirms_that_nested_folders_are_classes():
    write_folders(Path("data/cat"), ("indoors", "outdoors"))
    write_folders(Path("data/dog"), ("indoors", "outdoors"), seed=1)
    Path("map.txt").write_text("cat\ndog\n")
    assert splits("data", class_map="map.txt")[0].names == ["cat", "dog"]


def test_a_class_may_be_called_train():
    assert splits(write_folders(Path("data"), ("bus", "test_tube", "train"), count=30))[0].names[2] == "train"


@pytest.mark.parametrize("label", [0, 1, 7])
def test_a_single_class_is_refused(label):
    with pytest.raises(UsageError, match="one class"):
        linf_plugins.train(None, (toy_tensors(20)[0], [label] * 20))


@pytest.mark.parametrize("labels", [[f"id{n}" for n in range(20_000)], np.arange(20_000)], ids=["text", "numbers"])
def test_identifiers_are_refused_as_labels(labels):
    with pytest.raises(UsageError, match="20,000 different labels"):
        linf_plugins.train(None, (torch.rand(20_000, 2), labels))


def test_one_huge_label_is_refused_before_a_head_is_built():
    with pytest.raises(UsageError, match="the label 999,999"):
        linf_plugins.train(None, (torch.rand(40, 4), [0, 1] * 19 + [999_999] * 2))


@pytest.mark.parametrize(
    ("columns", "cause"), [(["x", "y"], "the column 'y'"), (["Unnamed: 0", "a", "label"], "the column 'Unnamed: 0'")]
)
def test_an_ambiguous_column_is_refused_by_name(columns, cause):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({name: np.arange(20) % 2 for name in columns})
    with pytest.raises(UsageError, match=cause):
        linf_plugins.train(None, table)


def test_the_command_line_has_no_label_column(capsys):
    assert "--label-column" in error_of(capsys, "train --label-column y")
