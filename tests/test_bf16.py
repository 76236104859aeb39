"""Every method runs in bf16, which is the default on processors and cards that have it."""

import pytest
import torch
from monai.networks.nets import UNet

import rsa
from rsa.data.phantom import patient
from rsa.methods import BASELINES, METHODS

pytestmark = pytest.mark.slow

BRIEF = {f"{name}_steps": 1 for name in ("stream", "inversion", "fsm", "upl", "finetune", "student")}


@pytest.fixture
def scans(monkeypatch):
    monkeypatch.setenv("RSA_PRECISION", "bf16")
    pair = patient("a", "ceT1")
    at = int(pair[1].voxels.sum((0, 1)).argmax())
    return [rsa.Scan("a", scan.voxels[..., at - 1 : at + 2], scan.affine) for scan in pair]


def assert_sound(bundle, scan):
    assert bundle.manifest.made_with["precision"] == "bf16"
    assert 0 < rsa.predict(bundle, scan)["a"].probabilities["tumour"].voxels.max() <= 1


def test_our_networks_train_adapt_and_predict(scans, tmp_path, monkeypatch):
    monkeypatch.setattr("rsa.approximation.inconsistency", lambda masks: torch.zeros(len(masks)))
    scan, label = scans
    methods = [name for name in METHODS if "balanced" not in name and name != "self-training"]
    steps = {f"{name}_steps": 1 for name in ("segmenter", "ddpm", "controlnet", "generalist", "painter")}
    source = rsa.train(scan, tmp_path / "source", labels=label, method=methods, profile="smoke", **steps, **BRIEF)
    for method in methods:
        assert_sound(rsa.adapt(source, scan, tmp_path / method, method=method), scan)


def test_a_wrapped_network_does_too(scans, tmp_path):
    network = UNet(2, 1, 2, (4, 8), (2,), num_res_units=1)
    how = {"classes": "region", "pixel_mm": 3, "intensity": "z-score", "axes": "RA", "tile": (16, 16)}
    source = rsa.wrap(network, tmp_path / "source", profile="smoke", **how)
    for method in [*(name for name in BASELINES if "eata" not in name), "self-training"]:
        adapted = rsa.adapt(source, scans[0], tmp_path / method, method=method, **BRIEF)
        assert 0 < rsa.predict(adapted, scans[0])["a"].probabilities["region"].voxels.max() <= 1
