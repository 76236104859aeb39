"""A stored result is served only to the very call that made it, and only while it is whole."""

import importlib.util
import os
import random
import subprocess
import sys
import threading
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rsa
import rsa.unet
from rsa.contract import Method, Run
from rsa.controlnet import train_controlnet
from rsa.core.checkpoint import load_state, save_state
from rsa.core.device import generator, seeded, weights
from rsa.core.fingerprint import call_id, fingerprint
from rsa.core.store import Store
from rsa.core.timing import own_memory
from rsa.data.cohort import open_cohort
from rsa.data.slices import to_slices
from rsa.evidential import EvidentialUNet
from rsa.finetune import NothingAccepted
from rsa.methods import METHODS, PARTS, load_grid, load_models
from rsa.paper.study import phantom_folder
from rsa.profiles import load_settings, settings_of
from rsa.unet import UNet


def network():
    with seeded(0):
        return nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU())


def test_unlike_values_have_unlike_fingerprints():
    values = [1, 1.0, "1", True, None, [1, [2]], [[1], 2], ("a", "bc"), ("ab", "c"), {"a": 1}, {"b": 1}, {1}, {2}]
    values += [torch.zeros(2), torch.zeros(1, 2), torch.zeros(2).int(), torch.ones(2), torch.ones(2).bfloat16()]
    values += [np.ones(2), np.float64(1), np.float64(2), nn.ReLU(), nn.Tanh(), torch.relu, torch.tanh, np.sin, np.cos]
    values += [load_settings("cpu"), load_settings("cpu", loss_lambda=0.2)]
    assert len(set(map(fingerprint, values))) == len(values)


def test_the_same_content_has_the_same_fingerprint():
    assert fingerprint(torch.arange(6).view(2, 3).T) == fingerprint(torch.tensor([[0, 3], [1, 4], [2, 5]]))
    assert fingerprint(network()) == fingerprint(deepcopy(network()))


def test_precision_is_part_of_a_stages_name(monkeypatch):
    names = set()
    for precision in ("fp32", "bf16"):
        monkeypatch.setenv("RSA_PRECISION", precision)
        names.add(call_id(train_controlnet))
    assert len(names) == 2


def test_all_our_own_code_has_a_name_and_the_same_in_another_process(bundle):
    """If this fails, a stage has come to mention a lock, a path or a new library, and would never be stored."""
    code = (
        "import sys, rsa; from rsa.methods import *; from rsa.profiles import *; from rsa.core.fingerprint import *;"
        "bundle = rsa.Bundle.open(sys.argv[1]); settings = settings_of(bundle);"
        "print(fingerprint(METHODS, PARTS, settings, load_models(bundle, ['segmenter', 'translator'], settings)))"
    )
    settings = settings_of(bundle)
    here = fingerprint(METHODS, PARTS, settings, load_models(bundle, ["segmenter", "translator"], settings))
    there = subprocess.check_output(
        [sys.executable, "-c", code, bundle.folder], env=os.environ | {"PYTHONHASHSEED": "1"}
    )
    assert there.decode().strip() == here


@pytest.fixture
def reloaded(monkeypatch):
    """Give one name of a module the meaning that it has after an edit to the module's text."""

    def change(module, name, old, new):
        module = importlib.import_module(module)
        text = Path(module.__file__).read_text("utf-8")
        assert old in text
        scope = {"__name__": module.__name__, "__package__": module.__package__}
        exec(text.replace(old, new), scope)
        monkeypatch.setattr(module, name, scope[name])

    return change


@pytest.mark.parametrize(
    ("module", "name", "old", "new", "stale"),
    [
        ("rsa.core.optimisers", "orthogonalise", "range(5)", "range(6)", True),
        ("rsa.core.optimisers", "Muon", "momentum: float = 0.95", "momentum: float = 0.9", True),
        ("rsa.core.optimisers", "math", "import math", "import cmath as math", True),
        ("rsa.controlnet", "diffusion_loss", "import torch\n", "import torch\n\n# a comment\n", False),
        ("rsa.controlnet", "Translator", "own + link(control)", "own - link(control)", True),
        ("rsa.controlnet", "encode", "The encoder's features and", "Other words, and", False),
        ("rsa.diffusion", "ddim", "use_clipped_model_output=True", "use_clipped_model_output=False", False),
    ],
)
def test_an_edit_outdates_only_the_stages_that_can_run_it(reloaded, module, name, old, new, stale):
    reloaded(module, name, old, old)
    before = call_id(train_controlnet)
    reloaded(module, name, old, new)
    assert call_id(train_controlnet) and (call_id(train_controlnet) != before) == stale


def test_an_edit_on_disk_counts_from_when_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path, store = tmp_path / "stage.py", Store(tmp_path / "work")

    def imported():
        specification = importlib.util.spec_from_file_location("rsa.stage", path)
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
        return module

    path.write_text("import torch\nLEVEL = 1\ndef stage(): return {'x': torch.tensor(LEVEL)}")
    old = imported()
    path.write_text(path.read_text().replace("= 1", "= 2"))
    assert store(old.stage)["x"] == 1 and store(imported().stage)["x"] == 2
    old.LEVEL = 3
    assert store(old.stage)["x"] == 3 and len(list(store.folder.glob("*.safetensors"))) == 3


def test_an_edit_to_a_layers_class_changes_the_models_fingerprint(reloaded, monkeypatch):
    model = EvidentialUNet((4, 8))
    before = fingerprint(model)
    reloaded("rsa.unet", "UNet", "max_pool2d", "avg_pool2d")
    assert fingerprint(model) == before, "it still has the class that it was built with"
    monkeypatch.setattr(UNet, "forward", rsa.unet.UNet.forward)
    assert fingerprint(model) != before


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[1], "momentum", 1),
        lambda model: setattr(model[0], "padding_mode", "reflect"),
        lambda model: setattr(model, "scale", torch.ones(1)),
        lambda model: model.register_buffer("hidden", torch.ones(1), persistent=False),
        lambda model: model[0].requires_grad_(False),
        lambda model: model[1].eval(),
        lambda model: setattr(model[2], "forward", torch.tanh),
    ],
)
def test_a_network_is_more_than_its_weights(change):
    change(model := network())
    assert fingerprint(model) != fingerprint(network())


class Mine(nn.Module):
    def forward(self, x):
        return x


class Subclass(nn.ReLU):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(Mine()),
        lambda model: model.append(nn.ModuleDict({"deep": Subclass()})),
        lambda model: model[0].register_forward_hook(lambda *_: None),
        lambda model: model[0].weight.register_hook(lambda gradient: -gradient),
        lambda model: setattr(model[2], "forward", lambda x: x),
        lambda model: setattr(model, "helpers", {"inside": [Mine().forward]}),
        lambda model: setattr(model, "table", Path("table.csv")),
        lambda model: setattr(model, "lock", threading.Lock()),
        lambda model: (setattr(model, "loop", []), model.loop.append(model.loop)),
    ],
)
def test_what_we_cannot_see_into_is_computed_and_not_stored(tmp_path, change):
    change(model := network())
    assert Store(tmp_path)(weights, model) and not list(tmp_path.iterdir())


def test_a_hook_on_every_network_counts_too():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert call_id(weights, network()) is None


def test_code_from_outside_the_package_is_never_served_from_the_store(tmp_path):
    calls = []
    for _ in range(2):
        Store(tmp_path)(lambda: calls.append(1) or {})
    assert len(calls) == 2


def test_a_bundle_is_not_taken_for_that_of_changed_code(study, bundle, tmp_path, monkeypatch):
    first = rsa.adapt(bundle, study / "target", tmp_path / "out", method="bn")
    forward = UNet.forward
    monkeypatch.setattr(UNet, "forward", lambda self, x: forward(self, -x))
    with pytest.raises(rsa.RSAError, match="different run"):
        rsa.adapt(bundle, study / "target", tmp_path / "out", method="bn")
    second = rsa.adapt(bundle, study / "target", tmp_path / "other", method="bn")
    assert second.manifest.parts != first.manifest.parts


@pytest.mark.parametrize("method", ["rsa", "rsa-plus", "bn", "sar", "cotta"])
def test_a_method_leaves_the_names_of_its_models_and_its_code_alone(study, bundle, plus_bundle, tmp_path, method):
    """Otherwise a resumed run, or a second process, would not find its stages."""
    source = plus_bundle if method == "rsa-plus" else bundle
    settings, grid = settings_of(source), load_grid(source)
    models = load_models(source, METHODS[method].parts, settings)
    slices = to_slices(open_cohort(study / "target")["target-00"], grid)[12:16]
    before = fingerprint(METHODS[method], models)
    with suppress(NothingAccepted):
        METHODS[method].adapt(models, slices, Run(settings, 0, grid.window, Store(tmp_path)))
    assert list(tmp_path.glob("*.safetensors")) and fingerprint(METHODS[method], models) == before


def test_registering_a_method_leaves_the_other_runs_finished(study, bundle, adapted, monkeypatch, no_training):
    monkeypatch.setitem(METHODS, "mine", Method(lambda models, target, run: None))
    assert rsa.adapt(bundle, study / "target", adapted.folder).manifest == adapted.manifest


def damaged(content, seed):
    """The bytes with a flipped bit, a zeroed block or a lost end."""
    chance, spoilt = random.Random(seed), bytearray(content)
    at = chance.randrange(min(len(content), chance.choice([8, 400, len(content)])))
    if seed % 3 == 0:
        spoilt[at] ^= 1 << chance.randrange(8)
    elif seed % 3 == 1:
        spoilt[at : at + 4096] = bytes(len(spoilt[at : at + 4096]))
    else:
        del spoilt[at:]
    return bytes(spoilt)


def test_a_damaged_stage_is_named_and_made_again(tmp_path, capsys):
    with seeded(0):
        model = nn.Linear(64, 64)
    Store(tmp_path)(weights, model)
    (path,) = tmp_path.glob("*.safetensors")
    whole = path.read_bytes()
    for seed in range(150):
        path.write_bytes(damaged(whole, seed))
        torch.testing.assert_close(Store(tmp_path)(weights, model), weights(model), atol=0, rtol=0)
        assert f"{path} is damaged" in capsys.readouterr().err and path.read_bytes() == whole


def test_a_damaged_checkpoint_is_named_and_not_used(tmp_path, capsys):
    path = tmp_path / "progress"
    save_state({"done": 4, "moments": [torch.rand(64, 64, generator=generator(0)), torch.tensor(True)]}, path)
    whole = path.read_bytes()
    for content in (damaged(whole, seed) for seed in range(600)):
        path.write_bytes(content)
        assert load_state(path) is None and f"{path} is damaged" in capsys.readouterr().err


def test_a_damaged_phantom_is_named_and_made_again(tmp_path, capsys):
    folder = phantom_folder(Store(tmp_path), 1)
    whole = {path: path.read_bytes() for path in folder.rglob("*.nii.gz")}
    assert phantom_folder(Store(tmp_path), 1) == folder and "damaged" not in capsys.readouterr().err
    path = min(whole)
    for spoil in (lambda: path.write_bytes(damaged(whole[path], 0)), path.unlink):
        spoil()
        assert phantom_folder(Store(tmp_path), 1) == folder and f"{folder} is damaged" in capsys.readouterr().err
        assert {file: file.read_bytes() for file in folder.rglob("*.nii.gz")} == whole


def large():
    model = nn.Module()
    model.register_buffer("ones", torch.ones(2**24))
    return model


def test_a_write_to_a_result_stays_with_its_caller(tmp_path):
    model, threads = large(), threading.enumerate()
    mine = Store(tmp_path)(weights, model)["ones"].add_(1)
    assert Store(tmp_path)(weights, model)["ones"].eq(1).all() and model.ones.eq(1).all() and mine.eq(2).all()
    assert threading.enumerate() == threads


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the pages of mapped files apart")
def test_a_result_that_is_only_read_takes_none_of_our_own_memory(tmp_path):
    model = large()
    Store(tmp_path)(weights, model)
    before = own_memory()
    stored = Store(tmp_path)(weights, model)["ones"]
    assert stored.min() == 1 and own_memory() - before < stored.nbytes / 4
    assert stored.add_(1).min() == 2 and own_memory() - before > stored.nbytes / 2
