import torch
from helpers import assert_same

from linf_plugins.models.weight_packing import unpacked


def test_a_packed_matrix_by_hand():
    stored = {
        "a.weight.kept": torch.tensor([[0b10000000, 0b10000000], [0b01000000, 0]], dtype=torch.uint8),
        "a.weight.values": torch.tensor([-1.0, -2, -3]),
        "a.weight.fill": torch.arange(9.0),
        "a.bias": torch.ones(2),
    }
    whole = torch.tensor([[-1.0, 1, 2, 3, 4, 5, 6, 7, -2], [0, -3, 2, 3, 4, 5, 6, 7, 8]])
    assert_same(
        unpacked(stored, torch.nn.ModuleDict({"a": torch.nn.Linear(9, 2)})),
        {"a.bias": torch.ones(2), "a.weight": whole},
    )
