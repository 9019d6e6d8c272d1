import pytest
import timm
import torch
from helpers import assert_same
from safetensors.torch import load_file, save_file

import linf_plugins
from linf_plugins.models.weight_packing import unpack_state_dict


def test_a_packed_matrix_is_unpacked_as_worked_by_hand():
    stored = {
        "a.weight.kept": torch.tensor([[0b10000000, 0b10000000], [0b01000000, 0]], dtype=torch.uint8),
        "a.weight.values": torch.tensor([-1.0, -2, -3]),
        "a.weight.fill": torch.arange(9.0),
        "a.bias": torch.ones(2),
    }
    whole = torch.tensor([[-1.0, 1, 2, 3, 4, 5, 6, 7, -2], [0, -3, 2, 3, 4, 5, 6, 7, 8]])
    assert_same(
        unpack_state_dict(stored, torch.nn.ModuleDict({"a": torch.nn.Linear(9, 2)})),
        {"a.bias": torch.ones(2), "a.weight": whole},
    )


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("kept", lambda bits: bits[:, :-1], "truncated"),
        ("kept", lambda bits: bits.repeat(100, 1), "different width"),
        ("fill", lambda fill: fill.repeat(100), "different width"),
        ("values", lambda values: values[:-1], "damaged"),
    ],
)
def test_sizes_are_checked_before_anything_is_unpacked(part, change, message, monkeypatch):
    name = "linf_dist_mini.e03_mnist"
    key = f"blocks.0.0.weight.{part}"
    stored = load_file(timm.get_pretrained_cfg(name).file)
    save_file(stored | {key: change(stored[key]).contiguous()}, "odd.safetensors")
    monkeypatch.setattr(torch.Tensor, "masked_scatter", None)
    with pytest.raises(linf_plugins.UsageError, match=message):
        linf_plugins.evaluate(name, checkpoint="odd.safetensors")
