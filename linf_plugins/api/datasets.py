"""`load_dataset`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from ..data import Source, Split


@dataclass(frozen=True)
class _Transformed(Dataset):
    split: Split
    transform: Callable

    @property
    def classes(self) -> list[str] | None:
        count = self.split.num_classes
        return list(self.split.names or map(str, range(count))) if count else None

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self.split.items[int(self.split.positions(np.asarray(index)))]
        if self.transform is not to_tensor or not isinstance(image, Tensor):  # an archive's floats are tensors already
            image = self.transform(image)
        return image, label if self.split.relabel is None else int(self.split.relabel[label])


def load_dataset(
    data_dir: str | os.PathLike | None = None,
    *,
    train: bool = True,
    dataset: str | None = None,
    transform: Callable = to_tensor,
) -> Dataset:
    """The images that `train` would read, as a torch `Dataset` for your own loop.

    Args:
        data_dir: A path in any layout that `--data-dir` takes. By default the packaged sample of Fashion-MNIST.
        train: Whether to take the training images, or the held-out ones.
        dataset: A timm dataset, as for `--dataset`.
        transform: From a PIL image to an input. By default a float tensor in [0, 1].

    Example:
        >>> image, label = linf_plugins.load_dataset(train=False)[0]
        >>> image.shape, label
        (torch.Size([1, 28, 28]), 9)
    """
    source = Source(os.fspath(data_dir) if data_dir else None, dataset)
    split = source.for_training(None, None, batch_size=1, seed=0)[0 if train else 1]
    if split.streamed:
        split.items.transform = transform
        return split.items
    return _Transformed(split, transform)
