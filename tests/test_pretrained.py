"""Pretrained weights: where they come from, what happens without them, and how they are trained."""

import json
import logging
import socket

import pytest
import torch
from matplotlib.cbook import get_sample_data
from matplotlib.image import imread
from safetensors.torch import load_file, save_file
from torch import nn

import rsa
from rsa.core import pretrained
from rsa.core.device import seeded
from rsa.core.files import checksum
from rsa.core.loop import fit
from rsa.core.optimisers import PRETRAINED_SHARE, StepSettings
from rsa.plus.resnet import ResNet
from rsa.profiles import load_settings
from rsa.verbs.reproduce import _as_plain_values

pytestmark = pytest.mark.slow

BRIEF = {"encoder_width": 64, "generalist_steps": 1, "generalist_learning_rate": 1e-6}


def kernel(bundle):
    return bundle.weights("generalist")["encoder.layer2.1.conv2.weight"]


def go_offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))

    def unreachable(*_, **__):
        logging.getLogger("huggingface_hub.utils").warning("Retrying")
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Random weights in ResNet-18's layout, which pass for the pinned file."""
    with seeded("stand-in"):
        state = ResNet(64, stages=4).state_dict() | {"fc.bias": torch.zeros(1000)}
    save_file(state, path := tmp_path / "private folder.safetensors")
    monkeypatch.setattr(pretrained, "SHA256", checksum(path))
    return path


def recognises_a_photograph(state):
    """Whether our encoder, under ResNet-18's own classifier, sees the uniform in Matplotlib's sample."""
    encoder = ResNet(64, stages=4).eval()
    assert set(encoder.load_state_dict(state, strict=False).unexpected_keys) == {"fc.weight", "fc.bias"}
    assert set(encoder.state_dict()) <= set(state)
    with get_sample_data("grace_hopper.jpg") as file:
        photograph = torch.tensor(imread(file, "jpg") / 255).float().permute(2, 0, 1)[None]
    features = encoder(nn.functional.interpolate(photograph, (224, 224), mode="area"))[-1].mean((2, 3))
    military_uniform = 652  # ImageNet's number for it
    return military_uniform in nn.functional.linear(features, state["fc.weight"], state["fc.bias"])[0].topk(3).indices


def test_the_real_weights_are_fetched_and_carry_a_short_training_from_t1_to_t2(tmp_path):
    """The one test that uses the network."""
    assert recognises_a_photograph(pretrained.pretrained_weights(load_settings("cpu").encoder))
    study = rsa.make_phantom(tmp_path / "study", patients=4)
    short = {"segmenter_steps": 100, "generalist_steps": 400, "painter_steps": 150, "student_steps": 100}
    source = rsa.train(study / "source", tmp_path / "source", profile="cpu", grid_fine_pixel_mm=0, **short)
    adapted = rsa.adapt(source, study / "target", tmp_path / "adapted", force=True)  # so short a training is borderline
    score = rsa.evaluate(rsa.segment(adapted, study / "test"), study / "test").patient.dice
    assert score > 40


def test_only_the_larger_profiles_use_them():
    used = {name: load_settings(name).encoder.is_pretrained for name in ("paper", "gpu", "cpu", "smoke")}
    assert used == {"paper": False, "gpu": True, "cpu": True, "smoke": False}


def test_a_local_file_trains_offline_travels_in_the_bundle_and_leaves_no_path(study, stand_in, tmp_path, monkeypatch):
    go_offline(monkeypatch)
    short = BRIEF | {"segmenter_steps": 1, "painter_steps": 1, "student_steps": 1}
    source = rsa.train(study / "source", tmp_path / "source", profile="smoke", encoder_weights=stand_in, **short)
    assert torch.allclose(kernel(source), load_file(stand_in)["layer2.1.conv2.weight"], atol=1e-4)
    manifest = (source.folder / "manifest.json").read_text()
    assert "private" not in manifest and json.loads(manifest)["settings"]["encoder"]["weights"] == "imagenet"
    stand_in.unlink()
    adapted = rsa.adapt(source, study / "target", tmp_path / "adapted")
    assert adapted.manifest.networks["generalist"].architecture["pretrained"]
    assert len(rsa.segment(adapted, study / "test")) == 2


def test_reproduce_hands_its_notebooks_the_local_file(stand_in):
    settings = load_settings("cpu", encoder_weights=stand_in)
    assert _as_plain_values(settings, ["encoder_weights"]) == {"encoder_weights": str(stand_in)}


@pytest.mark.parametrize(
    ("weights", "cause"),
    [("imagenet", "could not be downloaded"), ("missing.safetensors", "no such file"), ("cut", "is damaged")],
)
def test_weights_that_cannot_be_had_stop_the_training_with_both_ways_forward(
    study, stand_in, tmp_path, monkeypatch, refusal, caplog, no_training, weights, cause
):
    go_offline(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    (tmp_path / "cut").write_bytes(stand_in.read_bytes()[:1000])
    line = refusal("train", study / "source", "--out", "out", "--profile", "cpu", "--set", f"encoder_weights={weights}")
    assert cause in line and "encoder_weights=FILE" in line and "encoder_weights=none" in line
    assert not (tmp_path / "out").exists() and "Retrying" not in caplog.text


def test_the_papers_method_needs_none(study, tmp_path, monkeypatch):
    go_offline(monkeypatch)
    bundle = rsa.train(study / "source", tmp_path / "out", method="tent", profile="cpu", segmenter_steps=1)
    assert list(bundle.manifest.parts) == ["segmenter"]


def test_a_narrow_encoder_cannot_take_them():
    with pytest.raises(rsa.RSAError, match="encoder_width=64"):
        load_settings("cpu", encoder_width=32)


@pytest.mark.parametrize("optimiser", ["sgd", "adam", "muon"])
def test_pretrained_kernels_move_at_their_share_of_the_rate(optimiser):
    model = nn.ParameterList([torch.zeros(2), torch.zeros(16, 16, 1, 1)])
    settings = StepSettings(batch_size=1, optimiser=optimiser, learning_rate=0.1)

    def loss():
        return model[0].sum() + model[1].sum()

    fit(model, lambda step, random: (), loss, settings, steps=1, seed=0, label="test", pretrained=[model[1]])
    assert torch.allclose(model[0], torch.tensor(-0.1).to(model[0].device))
    assert torch.allclose(model[1], PRETRAINED_SHARE * model[0][0])
