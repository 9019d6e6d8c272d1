"""Verdicts kept on disk, so that a killed evaluation does not start over."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from ..runs import read_json, write_json
from .accuracy import Outcomes, Protocol


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "linf_plugins", "evaluations")


class Journal:
    """Named by a hash of the model, the images and the protocol, so that it can never resume a different evaluation."""

    def __init__(self, model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], protocol: Protocol) -> None:
        digest = hashlib.sha256(f"{model}{asdict(protocol)}".encode())
        for group in (model.state_dict().values(), (tensor for batch in batches for tensor in batch)):
            for tensor in group:
                digest.update(str(tensor.shape).encode())
                digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        self.path = _folder() / f"{digest.hexdigest()[:32]}.json"

    def read(self) -> Outcomes | None:
        if not self.path.exists():
            return None
        content = read_json(self.path)
        return Outcomes(
            {name: bytearray(map(int, flags)) for name, flags in content["flags"].items()}, content["proof_seconds"]
        )

    def write(self, outcomes: Outcomes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        flags = {name: "".join(map(str, flags)) for name, flags in outcomes.flags.items()}
        write_json(self.path, {"flags": flags, "proof_seconds": outcomes.proof_seconds})

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
