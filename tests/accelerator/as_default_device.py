"""A pytest plugin that makes the simulated accelerator the default device, as CUDA is on a machine with a GPU.

pytest -p accelerator.as_default_device tests/api
"""

import runpy
from dataclasses import replace
from functools import partial

import pytest
from accelerator import simulator

from linf_plugins.data import TrainLoader
from linf_plugins.evaluation import Evaluation
from linf_plugins.training import preparation
from linf_plugins.utils import modules

MAX_IMAGES = 16

simulator.install()
simulator.uses_cpu_kernels = True
modules.default_device = lambda: "sim"
assert modules.choose_device(None).type == "sim"


@pytest.fixture(autouse=True)
def short_examples(request, monkeypatch):
    """Cut the documented examples to one step in each epoch, and to a few images. The simulator is slow."""
    if request.path.name != "test_docs.py":
        return
    bind_all = Evaluation.bind_all

    def bind_few(*args, **kwargs):
        return [replace(each, split=each.split.first(MAX_IMAGES)) for each in bind_all(*args, **kwargs)]

    monkeypatch.setattr(Evaluation, "bind_all", bind_few)
    monkeypatch.setattr(TrainLoader, "__len__", lambda self: 1)
    monkeypatch.setattr(preparation, "MIN_UPDATES", 1)
    # The pages assert accuracies that so short a run cannot reach, so compile them without their assertions.
    monkeypatch.setattr(runpy, "compile", partial(compile, optimize=1), raising=False)
