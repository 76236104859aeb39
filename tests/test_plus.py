"""RSA+: its inputs, its votes, and what the adapted model does with none, one or two tumours."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial import distance
from torch.nn import functional as F

import rsa
from rsa.contract import Run
from rsa.core.device import generator
from rsa.core.store import Store
from rsa.data.batches import arrivals
from rsa.data.cohort import open_cohort
from rsa.data.facts import ClassFacts
from rsa.data.labels import tumour
from rsa.data.phantom import patient
from rsa.data.slices import Slice, to_slices
from rsa.methods import load_grid, load_models
from rsa.plus import contrast
from rsa.plus.method import adapt_plus, outline_votes, plus_rule
from rsa.plus.outline import outline
from rsa.plus.painter import paint, ranked_edges
from rsa.plus.slabs import Slabs, by_scan, neighbours, split_slabs, volume
from rsa.plus.views import predict_views
from rsa.plus.votes import Votes, agreement
from rsa.profiles import load_settings, settings_of

pytestmark = pytest.mark.slow

CPU = load_settings("cpu")


def stack(case, positions, thickness):
    return [Slice(torch.full((1, 4, 4), float(at)), case, at, (thickness, 1, 1)) for at in positions]


@pytest.fixture(scope="module")
def models(plus_bundle):
    return load_models(plus_bundle, plus_bundle.manifest.parts, settings_of(plus_bundle))


@pytest.fixture(scope="module")
def scans(study, plus_bundle):
    return [to_slices(scan, load_grid(plus_bundle)) for scan in open_cohort(study / "target").values()]


def test_it_is_the_default(plus_bundle, plus_adapted):
    assert plus_bundle.manifest.method == plus_adapted.manifest.method == "rsa-plus"


@pytest.mark.parametrize(("thickness", "expected"), [(1, [1, 4, 7]), (1.5, [2, 4, 6]), (8, [3, 4, 5])])
def test_neighbours_are_chosen_in_millimetres(thickness, expected):
    assert neighbours(stack("a", range(9), thickness), 3)[4] == expected


def test_a_missing_neighbour_is_the_slice_itself_and_never_another_patients():
    slices = stack("a", [0, 1, 5], 3) + stack("b", [6], 3)
    assert neighbours(slices, 3) == [[0, 0, 1], [0, 1, 1], [2, 2, 2], [3, 3, 3]]
    assert [len(scan) for scan in by_scan(slices)] == [3, 1]


def test_a_slabs_masks_follow_its_images():
    slices = stack("a", range(3), 3)
    slab = Slabs(slices, [each.image == 2 for each in slices], 3)[1]
    for alone, levels in ((0, [0, 1, 2]), (1, [1, 1, 1])):
        images, masks = split_slabs(slab.image[None], alone, generator())
        assert images[0, :, 0, 0].tolist() == levels and torch.equal(masks[:, 0] > 0, images == 2)


def test_the_small_filters_are_the_usual_ones():
    images = torch.rand(2, 3, 9, 7, generator=generator())
    assert torch.equal(contrast._brightest(images), F.max_pool2d(images, 3, 1, 1))
    kernel = np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16
    assert np.allclose(contrast._blur(images), ndimage.convolve(images.numpy(), kernel, mode="nearest"), atol=1e-6)


def test_a_border_stays_a_mixture_of_its_two_tissues():
    border = torch.tensor([0.1, 0.1, 0.1, 0.3, 0.9, 0.9, 0.9]).expand(50, 1, 3, 7)
    for mixing in (True, False):
        dark, *_, middle, _, _, bright = contrast.remap(border, 6, torch.tensor(mixing), generator())[:, 0, 1].T
        is_mixture = (middle - 0.75 * dark - 0.25 * bright).abs() < 1e-3
        assert (is_mixture.float().mean() > 0.4) == mixing, "exactly so, in the images that have a single curve"


def test_random_contrast_stays_in_range_and_makes_a_tumour_darker_about_as_often_as_brighter():
    masks = F.pad(torch.ones(400, 3, 8, 8), (8,) * 4)
    images = 0.4 + 0.5 * masks
    images[..., :2] = 0
    drawn = contrast.randomise_contrast(images, masks[:, None], CPU.facts, CPU.contrast, generator())
    darker = drawn[..., 10:14, 10:14].mean((1, 2, 3)) < drawn[..., :4, 10:14].mean((1, 2, 3))
    assert drawn.min() >= 0 and drawn.max() <= 1 and 0.3 < darker.float().mean() < 0.7


def test_ranked_edges_grow_with_the_share_and_barely_depend_on_gain(scans):
    image = scans[0][14].image[0].float()
    few, many = ranked_edges(image, (0.3, 0.9), 0.6)
    assert (few <= many).all() and 0 < few.sum() < many.sum() and not ranked_edges(0 * image, [0.5], 0.6).any()
    assert (ranked_edges(0.6 * image, [0.3], 0.6) != few).float().mean() < 0.02


def test_agreement_of_two_masks_is_their_dice_and_of_many_the_pooled_one():
    masks = torch.rand(4, 200, generator=generator()) > 0.6
    assert agreement(masks[:2]) == pytest.approx(1 - distance.dice(*masks[:2].numpy()))
    pairs = [(a, b) for i, a in enumerate(masks) for b in masks[:i]]
    pooled = sum(2 * (a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)
    assert agreement(masks) == pytest.approx(pooled) and agreement(torch.zeros(2, 5)) == 0


@pytest.mark.parametrize(("agree", "half"), [(1, 0.5), (0.25, 0.2), (0, 0)])
def test_the_painter_counts_by_its_generations_agreement_and_either_voter_can_be_left_out(agree, half):
    votes = Votes(painted=torch.ones(1, 1, 1, 1), direct=torch.zeros(1, 1, 1, 1), generations_agree=[float(agree)])
    assert [float(votes.joint(weight)) for weight in (0, 0.5, 1)] == pytest.approx([0, half, 1], abs=2e-3)


def test_where_the_voters_disagree_the_label_is_more_generous():
    scan = [Slice(torch.full((1, 60, 60), 0.5), "a", at, (2, 1, 1)) for at in range(9)]
    radius = torch.tensor(np.hypot(*np.ogrid[-30:30, -30:30])).float()
    cloud, alone = (-((radius / 14) ** 2)).exp().expand(9, 1, -1, -1), CPU.vote.model_copy(update={"painter_weight": 0})
    agreed, disputed = (
        outline_votes(Votes(painted, cloud, [1.0]), scan, alone, CPU.outline, CPU.facts)["label"]
        for painted in (cloud, 0 * cloud)
    )
    assert (agreed <= disputed).all() and disputed.sum() > 1.5 * agreed.sum() > 0


def test_only_a_self_trained_model_gets_the_eased_outline(plus_bundle, plus_adapted, scans):
    for bundle, is_student in ((plus_bundle, False), (plus_adapted, plus_adapted.manifest.report["kept_student"])):
        settings = settings_of(bundle)
        prediction = plus_rule(load_models(bundle, ["generalist"], settings), scans[0], settings)
        firm, eased = (
            outline(prediction.gamma, volume(scans[0]), scans[0][0].spacing, rule, settings.facts)
            for rule in (settings.outline, settings.outline.eased())
        )
        assert torch.equal(prediction.tumour, eased if is_student else firm) and not torch.equal(firm, eased)


def test_a_label_has_no_more_lesions_than_a_source_patient_had_and_a_prediction_has_them_all():
    scan = [Slice(torch.full((1, 40, 90), 0.5), "a", at, (2, 1, 1)) for at in range(10)]
    joint = torch.zeros(10, 1, 40, 90)
    for left, vote in ((5, 0.8), (35, 1.0), (65, 0.9)):
        joint[2:8, :, 14:26, left : left + 12] = vote
    for most, expected in ((1, [0, 1, 0]), (2, [0, 1, 1]), (5, [1, 1, 1])):
        facts = (ClassFacts(pieces=(1, most)),)
        label = outline_votes(Votes(joint, joint, [1.0]), scan, CPU.vote, CPU.outline, facts)["label"]
        assert label[5, 0, 20, [11, 41, 71]].tolist() == expected
    assert (outline(joint, volume(scan), (2, 1, 1), CPU.outline, CPU.facts)[5, 0, 20, [11, 41, 71]] > 0.5).all()


def test_generations_do_not_depend_on_the_batch(models, scans, plus_bundle, monkeypatch):
    monkeypatch.setenv("RSA_PRECISION", "fp32")
    how = ((0.5, 0.8), 2)
    whole = paint(models["painter"], scans[0], *how, 0)
    monkeypatch.setattr("rsa.core.device._BATCH_PIXELS", dict.fromkeys(["cpu", "cuda", "mps"], 1))
    assert torch.allclose(paint(models["painter"], scans[0], *how, 0), whole, atol=1e-3)
    assert not torch.allclose(paint(models["painter"], scans[0], *how, 1), whole, atol=1e-3)


def test_the_generalist_reads_the_neighbours_and_treats_left_and_right_alike(models, scans):
    plain = predict_views(models["generalist"], scans[0], mirror=True)
    flipped = [plane._replace(image=plane.image.flip(-1)) for plane in scans[0]]
    mirrored = predict_views(models["generalist"], flipped, mirror=True)
    assert torch.allclose(mirrored.flip(-1), plain, atol=1e-5)
    blinkered = deepcopy(models["generalist"])
    blinkered.reach_mm = 0
    assert (predict_views(blinkered, scans[0], mirror=True) - plain).abs().max() > 0.02


def test_in_batch_mode_no_prediction_owes_anything_to_a_later_scan(models, scans, plus_bundle, tmp_path):
    run = Run(settings_of(plus_bundle), 0, load_grid(plus_bundle).window, Store(tmp_path), "batch")
    (first,), _ = arrivals(2, 1, 0)
    both = torch.stack(adapt_plus(models, scans[0] + scans[1], run).online).chunk(2)[first]
    assert both.any() and torch.equal(both, torch.stack(adapt_plus(models, scans[first], run).online))


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A model that has really learnt, from patients with one tumour each. It is not pretrained, so it stays in T2."""
    folder = tmp_path_factory.mktemp("taught")
    study = rsa.make_phantom(folder / "study", patients=6)
    small = {"encoder_weights": "none", "encoder_width": 16, "generalist_widths": (16, 32, 32), "grid_fine_pixel_mm": 0}
    short = {"segmenter_steps": 100, "generalist_steps": 500, "painter_steps": 150, "student_steps": 150}
    plain = {"contrast_remapped": 0, "contrast_restyled": 0}
    source = rsa.train(study / "target", folder / "source", profile="cpu", **small, **short, **plain)
    return rsa.adapt(source, study / "test", folder / "adapted", force=True, doubt_most_strange=0)


def test_a_scan_with_no_tumour_can_come_out_empty(taught):
    masks = rsa.segment(taught, [patient(f"well-{number}", "hrT2", sides=[])[0] for number in range(6)])
    assert sum(not mask.voxels.any() for mask in masks.values()) >= 4


def test_both_sides_of_a_bilateral_patient_are_found(taught):
    for number in range(4):
        scan, label = patient(f"bilateral-{number}", "hrT2", sides=["left", "right"])
        found, truth = tumour(rsa.segment(taught, scan)[scan.case]), tumour(label)
        assert all(side.any() for side in np.split(found & truth, 2, axis=2)), scan.case
