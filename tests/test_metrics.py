import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.metrics import compute_average_surface_distance, compute_dice, compute_hausdorff_distance
from scipy import ndimage

import rsa
from rsa.metrics import dice, distances, score, slice_scores, summarise

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:monai")


def blobs(shape, seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return noise > np.quantile(noise, 0.85)


def monai_scores(prediction, truth, spacing):
    p, y = (torch.from_numpy(mask.copy())[None, None] for mask in (prediction, truth))
    options = {"include_background": True, "spacing": list(spacing)}
    directed = [compute_average_surface_distance(*pair, **options).item() for pair in ((p, y), (y, p))]
    hd95 = compute_hausdorff_distance(p, y, percentile=95, **options).item()
    return 100 * compute_dice(p, y).item(), np.mean(directed), hd95


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("shape", "spacing"), [((40, 56), (0.4, 0.7)), ((12, 30, 26), (1.5, 0.4, 0.6))])
def test_metrics_agree_with_monai(shape, spacing, seed):
    prediction, truth = blobs(shape, seed), blobs(shape, seed + 100)
    ours = dice(prediction, truth), *distances(prediction, truth, spacing)
    assert ours == pytest.approx(monai_scores(prediction, truth, spacing), rel=1e-4)


def test_both_scorings_agree_with_monai_on_files_stored_sagittally():
    prediction, truth = blobs((6, 30, 26), 1), blobs((6, 30, 26), 2)
    assert prediction.any((1, 2)).all() and truth.any((1, 2)).all()
    affine = np.array([[0, 0, 0.6, 0], [0, 0.4, 0, 0], [1.5, 0, 0, 0], [0, 0, 0, 1]])
    scores = rsa.evaluate(rsa.Scan("a", prediction, affine), rsa.Scan("a", truth, affine))
    by_slice = np.mean([monai_scores(*pair, (0.4, 0.6)) for pair in zip(prediction, truth, strict=True)], axis=0)
    for ours, theirs in ((scores.slice, by_slice), (scores.patient, monai_scores(prediction, truth, (1.5, 0.4, 0.6)))):
        assert (ours.dice, ours.assd, ours.hd95) == pytest.approx(tuple(theirs), rel=1e-4)


def test_a_placeholder_slice_is_scored_in_pixels_with_a_remark_or_in_the_given_spacing(capsys):
    mask, label = (rsa.Scan("a", blobs((40, 56), seed), np.eye(4)) for seed in (0, 1))
    in_mm = rsa.evaluate(mask, label, spacing=0.5).slice.assd
    assert not capsys.readouterr().err
    assert rsa.evaluate(mask, label).slice.assd == pytest.approx(2 * in_mm) and "pixels" in capsys.readouterr().err


def test_two_points_are_their_distance_apart():
    one, other = np.zeros((2, 9, 9), bool)
    one[1, 1] = other[4, 3] = True
    assert distances(one, other, (1, 2)) == pytest.approx((5, 5))


def test_a_miss_costs_10_mm_by_slice_and_is_left_out_by_patient():
    truth = np.zeros((3, 8, 8), bool)
    truth[:2, 2:5, 2:5] = True
    half = truth.copy()
    half[0] = False
    by_slice = summarise(slice_scores(half, truth, (1, 1, 1)))
    assert (by_slice.dice, by_slice.assd, by_slice.hd95, by_slice.count, by_slice.misses) == (50, 5, 5, 2, 1)
    by_patient = summarise([score(truth, truth, (1, 1, 1)), score(truth & False, truth, (1, 1, 1))])
    assert (by_patient.dice, by_patient.assd, by_patient.count, by_patient.misses) == (50, 0, 2, 1)


def test_a_tumour_free_patient_counts_only_as_a_false_alarm():
    label = rsa.Scan("a", np.zeros((8, 8, 2), np.uint8), np.eye(4))
    scores = rsa.evaluate(replace(label, voxels=label.voxels + 1), label)
    assert math.isnan(scores.patient.dice) and scores.as_dict()["patient"]["dice"] is None
    assert (scores.patient.count, scores.patient.false_alarms, scores.slice.false_alarms) == (0, 1, 2)
