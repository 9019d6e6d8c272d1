"""Verdicts kept on disk, so that a killed evaluation does not start over. Without a place for them, it still runs."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from ..utils.files import cache_folder, write_text
from ..version import __version__


class Journal:
    """A file for each attack on each batch, named by a hash of all that decides its verdicts."""

    def __init__(self) -> None:
        self.paths: list[Path] = []

    def remembered(
        self,
        what: str,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        attack: Callable[[Tensor, Tensor], list[bool]],
    ) -> list[bool]:
        """`attack(images, labels)`. The logits are hashed too, since a model is more than its weights."""
        digest = hashlib.sha256(f"{__version__} {what}".encode(errors="replace"))
        with torch.no_grad():
            for tensor in (images, labels, model(images)):
                digest.update(tensor.cpu().contiguous().numpy().data)
        self.paths.append(path := cache_folder("evaluations") / digest.hexdigest()[:32])
        with suppress(OSError):
            if len(text := path.read_bytes()) == len(labels) and not text.strip(b"01"):
                return [digit == ord("1") for digit in text]
        survivors = attack(images, labels)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, "".join("01"[holds] for holds in survivors))
        return survivors

    def discard(self) -> None:
        """Call this once the results are safe. Until then, running again costs no attacks."""
        for path in self.paths:
            with suppress(OSError):
                path.unlink()
