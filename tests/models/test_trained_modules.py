"""A module that `train` has trained keeps its description, whatever happens to it afterwards."""

import copy
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from helpers import toy_tensors, write_folders
from safetensors.torch import save_file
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
    with pytest.raises(UsageError, match="changed outside train"):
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
    with pytest.raises(UsageError, match="changed outside train"):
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


def as_plain_dict(model):
    return dict(model.state_dict())


def reload(model, state):
    model.load_state_dict(state)
    return model.eval()


def through_file(script):
    torch.jit.save(script, "script.pt")
    return torch.jit.load("script.pt")


def through_checkpoint(build, model, save, name):
    save(as_plain_dict(model), name)
    return load_model(build(), checkpoint=name)


COPIES = {
    "plain dict": lambda build, model: reload(build(), as_plain_dict(model)),
    "half precision": lambda build, model: reload(build(), {k: v.half() for k, v in model.state_dict().items()}),
    "torch file": lambda build, model: through_checkpoint(build, model, torch.save, "weights.pt"),
    "safetensors file": lambda build, model: through_checkpoint(build, model, save_file, "weights.safetensors"),
}
SCRIPTS = {
    "script": lambda _, model: through_file(torch.jit.script(model)),
    "trace": lambda _, model: through_file(torch.jit.trace(model, DATA[0])),
    "normalised trace": lambda _, model: through_file(torch.jit.trace(load_model(model), DATA[0])),
}


def predictions(model):
    return linf_plugins.evaluate(model, NEW_DATA, **QUICK).outcomes.predictions.tolist()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("route", COPIES | SCRIPTS)
def test_a_copy_of_the_tensors_alone_keeps_its_holdout_and_its_normalisation(route):
    model = plain()
    linf_plugins.train(model, DATA, mean=[0.4], std=[0.1], **TINY)
    duplicate = (COPIES | SCRIPTS)[route](plain, model.eval())
    assert scored(duplicate) == 12
    assert predictions(duplicate) == predictions(model)


@pytest.mark.parametrize("route", COPIES)
def test_a_copy_of_the_tensors_alone_keeps_its_domain(route):
    model = linf_plugins.train(certifiable(), DATA, eps=0.1, domain=None, **TINY).model
    duplicate = COPIES[route](certifiable, model)
    assert scored(duplicate) == 12
    assert get_description(duplicate).domain is None


def test_a_plain_torch_copy_keeps_its_holdout(trained):
    exported = linf_plugins.to_plain_torch(trained["certifiable"])
    assert b"linf_plugins.models" not in pickle.dumps(exported)
    assert scored(copy.deepcopy(exported)) == 12
    shutil.rmtree("cache")
    assert scored(pickle.loads(pickle.dumps(exported))) == 12


def test_renamed_weights_keep_their_holdout():
    model = plain()
    linf_plugins.train(model, DATA, **TINY)
    state = {f"{int(key[0]) + 1}{key[1:]}": value for key, value in model.state_dict().items()}
    assert scored(reload(nn.Sequential(nn.Identity(), *plain()), state)) == 12


def test_the_description_follows_the_weights_that_are_loaded_last():
    first = plain()
    second = plain()
    linf_plugins.train(first, DATA, mean=[0.4], std=[0.1], **TINY)
    linf_plugins.train(second, NEW_DATA, **TINY)
    model = plain()
    assert scored(reload(model, as_plain_dict(first))) == 12
    assert scored(reload(model, as_plain_dict(plain()))) == 120
    assert not get_description(model).needs_normalization
    assert scored(reload(first, as_plain_dict(second)), NEW_DATA) == 30


def test_packaged_weights_are_recognised():
    state = as_plain_dict(timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True))
    assert get_description(load_model(reload(timm.create_model("linf_dist_tiny"), state))).eps == 0.1


def test_an_unknown_safetensors_file_without_metadata_needs_its_normalisation(trained):
    save_file(as_plain_dict(trained["plain"]), "model.safetensors")
    with pytest.raises(UsageError, match="give --mean and --std"):
        scored(plain(), checkpoint="model.safetensors")
    given = load_model(plain(), checkpoint="model.safetensors", mean=[0.4], std=[0.1])
    assert predictions(given) == predictions(trained["plain"])


def test_fine_tuning_on_reordered_columns_keeps_the_holdout():
    table = pd.DataFrame(torch.rand(200, 3).numpy(), columns=["a", "b", "c"]).assign(label=[0, 1] * 100)
    reordered = table[["c", "label", "a", "b"]]
    first = linf_plugins.train(None, table, model_kwargs={"width": 8}, **TINY)
    second = linf_plugins.train(first.folder, reordered, **TINY)
    assert second.results["images"] == scored(second.model, table) == scored(second.folder, reordered) == 20
    assert linf_plugins.train(None, reordered, resume=second.folder).results == second.results


def test_a_timm_model_of_flexible_size_gets_images_of_the_size_that_it_was_built_for():
    model = timm.create_model("test_vit", img_size=8, patch_size=4, in_chans=1, num_classes=3, depth=1).eval()
    assert predictions(model) == model(2 * NEW_DATA[0] - 1).argmax(1).tolist()
    assert get_description(model).input_size == [1, 8, 8]


def train_in_a_plain_loop(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    nn.functional.cross_entropy(model(DATA[0]), DATA[1]).backward()
    optimizer.step()


@pytest.mark.parametrize("through_state_dict", [False, True])
def test_a_plain_loop_voids_the_holdout(originals, trained, through_state_dict):
    model = trained["plain"]
    assert scored(copy.deepcopy(model).half().float()) == 12
    train_in_a_plain_loop(model)
    if through_state_dict:
        state_dict = model.state_dict()
        model = copy.deepcopy(originals["plain"])
        model.load_state_dict(state_dict)
    with pytest.raises(UsageError, match="changed outside train"):
        scored(model)
    assert scored(model, NEW_DATA) == 300


def test_edited_weights_can_be_scored_on_the_holdout_when_it_is_passed_alone():
    folder = write_folders(Path("images"), count=90)
    model = linf_plugins.train(None, folder, model_kwargs={"width": 8}, **TINY).model
    model.head.weight.detach().round_(decimals=1)
    assert scored(model, linf_plugins.load_dataset(folder, train=False)) == 9


def test_fine_tuning_on_arrays_keeps_the_names_of_the_columns():
    table = pd.DataFrame({"mass": torch.rand(200), "age": torch.rand(200)})
    table["label"] = (table["mass"] > 0.5).astype(int)
    first = linf_plugins.train(None, table[:100], eps=0.01, model_kwargs={"width": 8}, **TINY)
    arrays = table[["mass", "age"]].to_numpy()[:100], table["label"].to_numpy()[:100]
    second = linf_plugins.train(first.folder, arrays, **TINY)
    assert get_description(second.model).feature_names == ["mass", "age"]
    assert scored(second.folder, table[:100][["age", "label", "mass"]]) == 10


def test_a_model_trained_without_crops_is_evaluated_without_them():
    folder = write_folders(Path("images"))
    settings = {"img_size": 8, "model_kwargs": {"patch_size": 4, "embed_dim": 12, "depth": 1}, "no_aug": True}
    description = get_description(linf_plugins.train("vit_tiny_patch16_224", folder, **settings, **TINY).model)
    assert (description.crop_pct, description.crop_mode) == (1, "squash")


def test_a_task_in_the_users_loop_removes_class_names_that_its_labels_may_contradict():
    model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True)
    CertifiedTask(model, eps=0.1, steps=1)(torch.rand(4, 1, 28, 28), torch.tensor([0, 1, 2, 0]))
    assert get_description(model).label_names is None


def test_finish_records_the_examples_and_the_class_names_of_its_loader():
    folder = write_folders(Path("images"), count=90)
    loader = torch.utils.data.DataLoader(linf_plugins.load_dataset(folder), 27, shuffle=True)
    model = timm.create_model("linf_dist_tiny", in_chans=1, img_size=8, width=8, num_classes=3)
    task = CertifiedTask(model, eps=0.1, steps=1)
    optimizer = task.create_optimizer()
    task(*next(iter(loader)))["loss"].backward()
    optimizer.step()
    task.finish(loader)
    assert get_description(model).label_names == ["ant", "bee", "cat"]
    with pytest.raises(UsageError, match="was trained on examples"):
        scored(model, folder)
    assert scored(model, linf_plugins.load_dataset(folder, train=False)) == 9
    assert scored(model, write_folders(Path("new"), count=30, seed=1)) == 30


def test_the_average_of_a_model_and_its_fine_tune_is_not_scored_on_the_data_of_either(trained):
    model = trained["plain"]
    fine_tune = copy.deepcopy(model)
    linf_plugins.train(fine_tune, NEW_DATA, **TINY)
    tuned = fine_tune.state_dict()
    assert scored(model, NEW_DATA) == 300
    model.load_state_dict({key: (value + tuned[key]) / 2 for key, value in model.state_dict().items()})
    for data in (DATA, NEW_DATA):
        with pytest.raises(UsageError, match="changed outside train"):
            scored(model, data)
    assert scored(model, toy_tensors(50, seed=11)) == 50


@pytest.mark.parametrize("statistics", [{"mean": [0.3], "std": [0.1]}, {}])
@pytest.mark.parametrize("kind", ["plain", "timm"])
def test_a_model_is_evaluated_with_the_normalisation_that_its_pyramid_task_had(kind, statistics):
    vit = {"in_chans": 1, "img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 1, "num_classes": 10}
    model = plain() if kind == "plain" else timm.create_model("vit_tiny_patch16_224", **vit)
    images = NEW_DATA[0]
    normalized = (images - 0.3) / 0.1 if statistics else images
    PyramidTask(model, **statistics)(normalized, NEW_DATA[1])
    with torch.no_grad():
        expected = model.eval()(normalized)
        torch.testing.assert_close(load_model(model)(images), expected, rtol=1e-3, atol=1e-4)
