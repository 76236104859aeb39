"""Views of a scan, steadiness, and the choice between two models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from rsa.contract import Run
from rsa.core.device import generator, place, seeded
from rsa.core.settings import override
from rsa.core.store import Store
from rsa.data.classes import TUMOUR
from rsa.data.facts import ClassFacts
from rsa.data.slices import Slice
from rsa.evidential import Logits
from rsa.plus.choice import choose, steadiness, target_statistics
from rsa.plus.generalist import Generalist
from rsa.plus.method import scans_to_vote_on
from rsa.plus.views import predict_views, turned
from rsa.profiles import load_settings, with_source


class ByRule(nn.Module):
    """A generalist that marks whatever a rule says of the middle slice."""

    views, reach_mm = Generalist.views, 3

    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def forward(self, slabs):
        return Logits(20 * (self.rule(slabs[:, 1:2]).float() - 0.5))


def scan_with(*blobs):
    image = torch.full((8, 1, 48, 64), 0.1)
    for row, column, level in blobs:
        image[2:6, :, row : row + 12, column : column + 12] = level
    return [Slice(plane, "a", at, (2, 1, 1)) for at, plane in enumerate(image)]


def fixed_place(image):
    mask = torch.zeros_like(image)
    mask[..., 18:30, 8:20] = image.amax((1, 2, 3), keepdim=True) > 0.5
    return mask


@pytest.fixture
def run(tmp_path):
    settings = with_source(load_settings("smoke"), TUMOUR, (ClassFacts(volume_cm3=(0.5, 2)),))
    return Run(settings, 0, (32, 32), Store(tmp_path))


def test_a_turn_is_scipys():
    image = ndimage.gaussian_filter(np.random.default_rng(0).random((41, 61)), 2).astype(np.float32)
    expected = ndimage.rotate(image, 8, reshape=False, order=1)
    assert np.allclose(turned(torch.tensor(image)[None, None], 8, 1)[0, 0, 8:-8, 8:-8], expected[8:-8, 8:-8], atol=1e-4)


@pytest.mark.parametrize("mirror", [True, False])
def test_every_view_puts_a_lesion_back_where_it_is_even_in_a_corner(mirror):
    scan = scan_with((0, 0, 1), (20, 40, 1))
    gamma = predict_views(ByRule(lambda image: image > 0.6), scan, mirror)
    truth = torch.stack([plane.image for plane in scan]) > 0.6
    assert ((gamma > 0.5) != truth).sum() < 0.03 * truth.sum() and gamma[3, 0, 0, 0] > 0.99


def test_a_model_that_follows_the_image_is_steadier_than_any_that_fails(run):
    scans = [scan_with((18, 8, 1), (10, 44, 0.5))]
    sound = ByRule(lambda image: image > 0.7)
    failures = {
        "nothing": lambda image: image > 2,
        "everything": lambda image: image > -1,
        "a second blob": lambda image: image > 0.35,
        "a fixed place": fixed_place,
    }
    assert steadiness(sound, scans, run) > 0.93
    for name, rule in failures.items():
        assert choose(sound, ByRule(rule), scans, run).model is sound, name
        assert choose(ByRule(rule), sound, scans, run).model is sound, name


def test_of_two_equal_models_the_first_is_kept(run):
    start, same = (ByRule(lambda image: image > 0.7) for _ in range(2))
    assert choose(start, same, [scan_with((18, 8, 1))], run).model is start


def test_the_targets_statistics_are_those_of_its_slabs_and_nothing_else_changes(monkeypatch):
    monkeypatch.setenv("RSA_PRECISION", "fp32")
    with seeded():
        model = place(Generalist([8, 8], 8, False, reach_mm=0, classes=1))
    images = torch.rand(16, 1, 32, 32, generator=generator())
    state = target_statistics(model, [Slice(image, "a", at, (3, 1, 1)) for at, image in enumerate(images)], 0)
    model.cpu()
    expected = model.encoder.conv1((images.expand(-1, 3, -1, -1) - 0.45) / 0.225).mean((0, 2, 3))
    assert torch.allclose(state["encoder.bn1.running_mean"], expected, atol=1e-4)
    assert all(torch.equal(state[name], parameter) for name, parameter in model.named_parameters())
    assert not model.encoder.bn1.running_mean.any()


def test_slices_far_from_anything_are_read_once_and_get_the_same_mask():
    image = torch.full((150, 1, 48, 64), 0.1)
    image[125:131, :, 20:32, 40:52] = 1
    scan, read = [Slice(plane, "a", at, (2, 1, 1)) for at, plane in enumerate(image)], []
    model = ByRule(lambda slices: read.append(len(slices)) or slices > 0.6)
    every = predict_views(model, scan, mirror=True)
    assert sum(read) == 4 * 150
    read.clear()
    assert torch.allclose(predict_views(model, scan, mirror=True, least=0.02), every, atol=1e-4)
    assert sum(read) == 150 + 3 * (6 + 2 * 3)
    assert predict_views(model, scan[:100], mirror=True, least=0.02).max() < 0.02


def test_a_large_cohort_is_sampled_in_whole_scans_with_every_corrected_one(run):
    scans = [[plane._replace(case=f"case-{number}") for plane in scan_with()] for number in range(40)]

    def chosen(most, scans=scans, seed=0, corrected=()):
        own = replace(run, seed=seed, settings=override(run.settings, {"vote_most_slices": most}))
        return [scan[0].case for scan in scans_to_vote_on(scans, own, dict.fromkeys(corrected))]

    assert [len(chosen(most)) for most in (1, 160, 161, 320, 9999)] == [12, 20, 21, 40, 40]
    assert chosen(160, scans[::-1]) == chosen(160)[::-1] and chosen(160, seed=1) != chosen(160)
    left_out = min(set(chosen(320)) - set(chosen(160)))
    assert set(chosen(160, corrected=[left_out])) == {*chosen(160), left_out}
