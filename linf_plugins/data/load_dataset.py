"""From a folder or a file to a torch `Dataset`."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from .classes import count_classes_in
from .config import SplitConfig
from .images import as_pillow
from .opening import training_splits
from .split import Split


class _Transformed(Dataset):
    def __init__(self, split: Split, transform: Callable) -> None:
        self.split, self.transform, self.targets = split, transform, split.labels().tolist()
        self.classes = list(split.names or map(str, range(count_classes_in(split) or 0)))

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, _ = self.split.items[int(self.split.positions(np.asarray(index)))]
        if not (isinstance(image, Tensor) and image.is_floating_point()):
            image = self.transform(as_pillow(image))
        elif self.transform is not to_tensor:
            image = self.transform(image)
        return image, self.targets[index]


def load_dataset(
    data_dir: str | os.PathLike | None = None,
    *,
    train: bool = True,
    dataset: str | None = None,
    transform: Callable = to_tensor,
    **settings: Any,
) -> Dataset:
    """The images that `train` would read, as a torch `Dataset` for your own loop.

    Args:
        data_dir: A path in any layout that `--data-dir` takes. By default the packaged sample of Fashion-MNIST.
        train: Whether to take the training images, or the held-out ones.
        dataset: A dataset's name, as for `--dataset`.
        transform: From a PIL image to an input. By default a float tensor in [0, 1]. Images of more than 8 bits are
            such tensors already.
        **settings: Any other flag in the group "data" of `linf train --help`, such as `pixel_max=4095`.

    Example:
        >>> image, label = linf_plugins.load_dataset(train=False)[0]
        >>> image.shape, label
        (torch.Size([1, 28, 28]), 9)
    """
    config = SplitConfig.from_keywords({"data_dir": data_dir, "dataset": dataset, **settings}, "load_dataset")
    split = training_splits(config, batch_size=1, seed=0)[0 if train else 1]
    if split.streamed:
        split.items.transform = transform
        return split.items
    return _Transformed(split, transform)
