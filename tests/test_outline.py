"""From votes to tumours, on the phantom's own truth: no network takes part."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from rsa.data.labels import tumour
from rsa.data.phantom import VOXEL_MM, patient
from rsa.data.scans import reoriented
from rsa.metrics import dice
from rsa.plus.outline import flow, outline
from rsa.profiles import load_settings

RULE = load_settings("cpu").outline


def head(case, sides):
    scan, label = patient(case, "hrT2", sides=sides)
    return (reoriented(scan) / np.percentile(scan.voxels, 99.5)).clip(0, 1), tumour(label)


def masked(votes, image, spacing=VOXEL_MM, rule=RULE):
    return outline(torch.tensor(votes.copy()), torch.tensor(image.copy()), spacing, rule).numpy() > 0.5


def ball(centre_mm, radius_mm, shape, spacing):
    axes = np.ogrid[tuple(map(slice, shape))]
    return sum((axis * size - at) ** 2 for axis, size, at in zip(axes, spacing, centre_mm, strict=True)) < radius_mm**2


def test_a_scan_with_faint_votes_a_speck_or_none_is_empty():
    image, _ = head("well", [])
    speck = ball((20, 30, 30), 1.5, image.shape, VOXEL_MM)
    for votes in (0.3 * ball((20, 30, 30), 8, image.shape, VOXEL_MM), 1.0 * speck, 0.0 * speck):
        assert not masked(votes, image).any()


@pytest.mark.parametrize("case", ["a", "b", "c"])
def test_both_of_two_tumours_are_kept_and_a_doubtful_one_is_not(case):
    image, truth = head(case, ["left", "right"])
    labels, _ = ndimage.label(truth)
    small, large = (labels == number for number in np.bincount(labels.ravel()).argsort()[-3:-1])
    assert dice(masked(0.95 * truth, image), truth) > 85 and masked(0.95 * truth, image)[small].mean() > 0.7
    assert not masked(0.95 * large + 0.5 * small, image)[small].any()


@pytest.mark.parametrize("spacing", [(1.5, 1.4, 1.4), (1, 0.65, 0.65), (3, 1, 1)])
def test_a_small_sure_tumour_survives_beside_one_a_hundred_times_its_size(spacing):
    shape = [round(length / size) for length, size in zip((45, 45, 90), spacing, strict=True)]
    large, small = ball((21, 22, 22), 17, shape, spacing), ball((21, 22, 70), 3.5, shape, spacing)
    found = masked(1.0 * large + 0.9 * small, np.full(shape, 0.5), spacing)
    assert found[large].mean() > 0.9 and found[small].mean() > 0.7


@pytest.mark.parametrize("negative", [False, True])
def test_grey_levels_mend_a_misplaced_vote_whichever_is_brighter(negative):
    image, truth = head("a", ["left"])
    image, votes = 1 - image if negative else image, np.roll(1.0 * truth, 4, axis=1)
    blind = RULE.model_copy(update={"appearance": 0, "flow_mm": 0})
    assert dice(masked(votes, image), truth) > dice(masked(votes, image, rule=blind), truth) + 5


def test_a_single_slice_can_hold_a_tumour():
    disc = ball((0, 20, 20), 4, (1, 40, 40), (1, 1, 1))
    assert dice(masked(1.0 * disc, 0.2 + 0.5 * disc, (1, 1, 1)), disc) > 90


def test_flow_is_a_gaussian_blur_within_a_tissue_and_stops_at_its_border():
    spot, spacing = np.zeros((31, 41, 41)), (1.0, 0.5, 0.5)
    spot[15, 20, 20] = 1
    spread = flow(spot, np.zeros_like(spot), spacing, RULE)
    sigmas = [
        np.sqrt((spread * ((at - at.mean()) * size) ** 2).sum())
        for at, size in zip(np.indices(spot.shape), spacing, strict=True)
    ]
    assert spread.sum() == pytest.approx(1) and sigmas == pytest.approx([RULE.flow_mm] * 3, rel=0.01)
    assert flow(spot, 1.0 * (np.indices(spot.shape)[2] > 20), spacing, RULE)[..., 21:].sum() < 1e-6
