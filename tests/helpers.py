import gzip
import struct
from types import SimpleNamespace

import numpy as np
import timm
import torch
from PIL import Image

from linf_plugins.cli import main
from linf_plugins.data import DataConfig, SplitConfig, open_data, training_splits
from linf_plugins.loading import open_model
from linf_plugins.training.preparation import build_stepper
from linf_plugins.training.settings import FLAGS, complete_method, resolve

CONNECTED = ["linf_dist_tiny", "linf_dist_hybrid_tiny", "linf_sortnet_tiny", "linf_sortnet_hybrid_tiny"]
CONNECTED += ["relu_mlp_tiny", "groupsort_mlp_tiny"]
CERTIFIABLE = [*CONNECTED, "linf_dist_conv_tiny", "relu_conv_tiny"]


def words(*parts):
    """Strings are split at spaces, and paths are kept whole."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def linf(*parts):
    return main(words(*parts))


def error_of(capsys, *parts):
    """The one line that a refused command prints."""
    capsys.readouterr()
    assert linf(*parts) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def toy_images(count, classes=3, side=8, seed=0):
    labels = np.arange(count) % classes
    patterns = np.random.default_rng(99).uniform(40, 215, (classes, side, side))
    noise = np.random.default_rng(seed).normal(0, 30, (count, side, side))
    return (patterns[labels] + noise).clip(0, 255).astype(np.uint8), labels.astype(np.uint8)


def write_idx(folder, zipped=False, **kwargs):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate((("train", 128), ("t10k", 45))):
        for kind, array in zip(("images", "labels"), toy_images(count, seed=seed, **kwargs), strict=True):
            content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
            name = f"{split}-{kind}-idx{array.ndim}-ubyte{'.gz' * zipped}"
            (folder / name).write_bytes(gzip.compress(content) if zipped else content)
    return folder


def write_folders(folder, names=("ant", "bee", "cat"), count=12, seed=0):
    for n, (pixels, label) in enumerate(zip(*toy_images(count, len(names), seed=seed), strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / names[label] / f"{n}.png")
    return folder


@torch.no_grad()
def scrambled(name, **kwargs):
    """Identity init, zero biases and zero running means would hide a skipped branch."""
    model = timm.create_model(name, **{"in_chans": 1, "img_size": 2, "width": 8, "num_classes": 3, **kwargs})
    for key, tensor in model.state_dict().items():
        if not key.startswith("normalize"):
            tensor.uniform_(0.2, 3) if key.endswith("running_var") else tensor.normal_()
    return model.eval()


def tiny_vit(**kwargs):
    shape = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}
    return timm.create_model("vit_tiny_patch16_224", **shape | kwargs)


def tiny_resnet():
    return timm.create_model("test_resnet", num_classes=5)


def assert_same(first, second, **tolerances):
    torch.testing.assert_close(first, second, **tolerances or {"rtol": 0, "atol": 0})


OUTPUT_FORMS = {
    "tuple": lambda logits: (logits, logits.sum()),
    "dict": lambda logits: {"features": None, "logits": logits},
    "object": lambda logits: SimpleNamespace(logits=logits),
}


class Returning(torch.nn.Module):
    """A model that returns its logits inside something else, as transformers' do."""

    def __init__(self, net, form):
        super().__init__()
        self.net, self.form = net, form

    def forward(self, x):
        return OUTPUT_FORMS[self.form](self.net(x))


def warnings_of(capsys, *parts):
    """The warnings of a command that succeeds."""
    capsys.readouterr()
    assert linf(*parts) == 0
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("linf: warning")]


def toy_tensors(count=128, seed=0):
    pixels, labels = toy_images(count, seed=seed)
    return torch.from_numpy(pixels)[:, None] / 255, torch.from_numpy(labels).long()


def splits(path=None, **settings):
    """What a run would train on, and be evaluated on."""
    return training_splits(SplitConfig(data_dir=path, **settings), batch_size=4, seed=0)


def evaluation_split(path=None, split=None, **settings):
    return open_data(path, DataConfig(**settings)).for_evaluation(split)


def settings_of(preset, **flags):
    """Every setting, also those of methods that the run does not use."""
    return SimpleNamespace(**{name: entry.default for name, entry in FLAGS.items()} | resolve(preset, flags).as_dict())


def stepper_of(model, world_size=1, **settings):
    """For images of 3 × 8 × 8. A timm model is behind a normalisation by 0.5 and 0.5."""
    loaded = open_model(model)
    if not getattr(model, "normalizes_input", False):
        loaded = loaded.described(input_size=(3, 8, 8), mean=[0.5] * 3, std=[0.5] * 3)
    settings = complete_method(resolve(None, settings, model), loaded.on_pixels, loaded.description.input_size)
    return build_stepper(settings, loaded, world_size=world_size)
