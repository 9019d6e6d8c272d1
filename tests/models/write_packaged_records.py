"""Write the training records of the packaged weights, by which evaluation recognises their training images.

    python tests/models/write_packaged_records.py DATA

DATA has the folders mnist, fashion-mnist, cifar10 and tiny-imagenet.
Run this again if the way that images are hashed changes.
"""

import argparse
import json
from pathlib import Path

import torch
from torchvision.transforms.functional import pil_to_tensor

from linf_plugins.data.holdout import divide_by_content
from linf_plugins.data.opening import open_data
from linf_plugins.data.split import Arrays, DataConfig, Split
from linf_plugins.models.family import WEIGHTS_FOLDER
from linf_plugins.models.pretrained import PACKAGED_RECORDS


def in_memory(split: Split) -> Split:
    """Decode the images, so that they are hashed by their pixels and are recognised in any file format."""
    images = [
        image if isinstance(image, torch.Tensor) else pil_to_tensor(image) for image, _ in split.examples(len(split))
    ]
    images = torch.broadcast_tensors(*images)  # some of Tiny-ImageNet's files are grey
    return Split(Arrays(torch.stack(images), split.labels()))


def create_entry(data: Path | None) -> dict:
    """Return the entry that a run on the whole training split would record. None stands for the bundled sample."""
    splits = open_data(data, DataConfig())
    test = splits.for_evaluation()
    train, _ = divide_by_content(in_memory(splits.get("train", ())), in_memory(test), 0, None)
    (entry,) = train.record
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds the datasets")
    root = parser.parse_args().data
    entries = {dataset: create_entry(root / dataset) for dataset in PACKAGED_RECORDS}
    entries["fashion-mnist-sample"] = create_entry(None)
    for names in PACKAGED_RECORDS.values():
        # A sample's splits are parts of the full ones, so neither test set overlaps either training set.
        disjoint = [digest for name in names for digest in entries[name]["disjoint"]]
        for name in names:
            (WEIGHTS_FOLDER / f"{name}.json").write_text(json.dumps(entries[name] | {"disjoint": disjoint}) + "\n")


if __name__ == "__main__":
    main()
