"""Verdicts kept on disk, so that a killed evaluation does not start over. Without a place for them, it still runs."""

import hashlib
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict

import torch
from torch import Tensor, nn

from ..cache import cache_folder
from ..errors import UsageError
from ..runs import read_json, write_json
from ..version import __version__
from .accuracy import Outcomes, Protocol


class Journal:
    """Named by a hash of the model, the images and the protocol, so that it can never resume a different evaluation."""

    def __init__(self, model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], protocol: Protocol) -> None:
        digest = hashlib.sha256(f"{__version__}{model}{asdict(protocol)}".encode())
        weights = (value for value in model.state_dict().values() if isinstance(value, Tensor))
        for group in (weights, (tensor for batch in batches for tensor in batch)):
            for tensor in group:
                digest.update(str(tensor.shape).encode())
                digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        folder = cache_folder("evaluations")
        self.path = folder and folder / f"{digest.hexdigest()[:32]}.json"

    def read(self) -> Outcomes | None:
        try:
            flags = read_json(self.path)["flags"] if self.path else {}
            verdicts = {name: bytearray(map(int, text)) for name, text in flags.items()}
        except OSError:
            return None
        except (AttributeError, KeyError, TypeError, UsageError, ValueError):
            warnings.warn(f"the journal {self.path} is damaged, so the evaluation starts over", stacklevel=1)
            return None
        return Outcomes(verdicts) if verdicts else None

    def write(self, outcomes: Outcomes) -> None:
        if self.path:
            with suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                flags = {name: "".join(map(str, verdicts)) for name, verdicts in outcomes.flags.items()}
                write_json(self.path, {"flags": flags})

    def discard(self) -> None:
        if self.path:
            with suppress(OSError):
                self.path.unlink()
