"""A module that `train` has trained keeps its description, whatever happens to it afterwards."""

import copy
import pickle

import pytest
import timm
import torch
from helpers import toy_tensors
from torch import nn

import linf_plugins
from linf_plugins import CertifiedTask, PyramidTask, UsageError, load_model
from linf_plugins.extend import Task
from linf_plugins.layers import Normalize
from linf_plugins.models import get_description

DATA = toy_tensors(120)
NEW_DATA = toy_tensors(300, seed=7)
QUICK = {"attacks": "none", "workers": 0, "check_class_order": False}
TINY = {"epochs": 1, "batch_size": 32, "quiet": True, **QUICK}


def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 10))


def certifiable():
    return timm.create_model("linf_dist_tiny", in_chans=1, img_size=8, width=8, depth=2)


def scored(model, data=DATA, **settings):
    return linf_plugins.evaluate(model, data, **QUICK, **settings)["images"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    settings = {"output": tmp_path_factory.mktemp("runs"), **TINY}
    models = {"plain": plain(), "certifiable": certifiable()}
    linf_plugins.train(models["plain"], DATA, mean=[0.4], std=[0.1], **settings)
    linf_plugins.train(models["certifiable"], DATA, eps=0.1, domain=None, **settings)
    return models


@pytest.fixture
def trained(originals):
    return copy.deepcopy(originals)


def test_a_stopped_run_leaves_the_module_described(trained):
    def stop(row):
        raise KeyboardInterrupt

    model = plain()
    with pytest.raises(KeyboardInterrupt):
        linf_plugins.train(model, DATA, mean=[0.4], std=[0.1], callback=stop, **TINY)
    assert get_description(model) == get_description(trained["plain"])
    assert scored(model) == 12


def test_a_refused_run_leaves_the_module_undescribed():
    model = plain()
    with pytest.raises(UsageError, match="needs a certifiable model"):
        linf_plugins.train(model, DATA, eval_metric="certified", **TINY)
    assert get_description(model) == get_description(plain())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_plain_modules_state_dict_carries_its_description(trained, clone):
    state = clone(trained["plain"]).state_dict()
    assert list(state) == list(plain().state_dict())
    torch.save(state, "weights.pt")
    description = get_description(load_model(plain(), checkpoint="weights.pt"))
    assert description.mean == pytest.approx([0.4])
    assert scored(plain(), checkpoint="weights.pt") == 12


def test_a_wrappers_state_dict_does_not_normalise_twice(trained):
    def wrap(model):
        return nn.Sequential(Normalize([0.4], [0.1], 1), model)

    torch.save(wrap(trained["plain"]).state_dict(), "weights.pt")
    assert not get_description(load_model(wrap(plain()), checkpoint="weights.pt")).needs_normalization
    assert scored(wrap(plain()), checkpoint="weights.pt") == 12


def test_the_record_follows_layers_into_a_new_container(trained):
    model = nn.Sequential(*list(trained["plain"])[:-1], nn.Linear(8, 10))
    assert scored(model) == 12
    torch.save(model.state_dict(), "weights.pt")
    assert scored(plain(), checkpoint="weights.pt") == 12
    with pytest.warns(UserWarning, match="which are left out"):
        assert linf_plugins.train(model, DATA, holdout=0.5, **TINY).results["images"] <= 12


def test_training_shared_layers_adds_to_the_record_of_their_first_model(trained):
    linf_plugins.train(nn.Sequential(*trained["plain"]), NEW_DATA, **TINY)
    assert scored(trained["plain"], NEW_DATA) == 30


def test_an_unbounded_domain_follows_layers_into_a_new_container(trained):
    assert get_description(nn.Sequential(*trained["certifiable"].chain())).domain is None


class OwnForward(Task):
    def forward(self, input, target):
        return {"loss": self.criterion(self.trainable_module(input), target)}


TASKS = {
    "certified": lambda models: CertifiedTask(models["certifiable"], eps=0.1, steps=1),
    "pyramid": lambda models: PyramidTask(models["plain"]),
    "plugin": lambda models: OwnForward(models["plain"]),
    "new container": lambda models: Task(nn.Sequential(*models["plain"])),
}


@pytest.mark.parametrize("kind", TASKS)
def test_a_task_in_the_users_loop_voids_the_holdout(trained, kind):
    task = TASKS[kind](trained)
    with torch.no_grad():
        task(*DATA)
    assert scored(task.model) == 12

    task(*DATA)["loss"].backward()
    with pytest.raises(UsageError, match="by a task outside train"):
        scored(task.model)
    assert scored(task.model, split="train") == 120
    assert scored(task.model, NEW_DATA) == 300


def test_earlier_weights_have_their_holdout_until_they_are_trained_again(trained):
    model = trained["plain"]
    state = copy.deepcopy(model.state_dict())
    task = Task(model)
    task(*DATA)
    model.load_state_dict(state)
    assert scored(model) == 12
    task(*DATA)
    with pytest.raises(UsageError, match="by a task outside train"):
        linf_plugins.train(model, DATA, **TINY)


def test_new_examples_that_are_mixed_with_training_examples_are_accounted_for(trained):
    pool = [torch.cat(parts) for parts in zip(DATA, NEW_DATA, strict=True)]
    with pytest.warns(UserWarning, match="of the 420 examples .* an array of their own") as caught:
        count = scored(trained["plain"], tuple(pool))
    assert str(caught[0].message).startswith(f"{420 - count} of")


@pytest.mark.filterwarnings("error")
def test_the_models_own_data_needs_no_explanation(trained):
    assert scored(trained["plain"]) == 12


@pytest.mark.parametrize("variant", ["random", "universal"])
def test_a_pyramid_without_an_attack_refuses_to_be_untargeted(variant):
    with pytest.raises(UsageError, match="does not accept --attack-targeted"):
        PyramidTask(plain(), targeted=False, **{variant: True})


@pytest.mark.parametrize("wrap", [timm.utils.ModelEmaV3, torch.optim.swa_utils.AveragedModel, nn.Sequential])
def test_a_wrapper_is_not_evaluated_without_the_normalisation_of_its_model(wrap):
    model = plain()
    trained = linf_plugins.train(model, DATA, mean=[0.4], std=[0.1], **TINY).model
    expected = linf_plugins.evaluate(model, NEW_DATA, **QUICK)["clean"]
    with pytest.raises(UsageError, match="trained with mean"):
        linf_plugins.evaluate(wrap(model), NEW_DATA, **QUICK)
    assert linf_plugins.evaluate(wrap(model), NEW_DATA, mean=[0.4], std=[0.1], **QUICK)["clean"] == expected
    assert linf_plugins.evaluate(wrap(trained), NEW_DATA, **QUICK)["clean"] == expected
