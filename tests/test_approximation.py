import math

import pytest
import torch

from rsa.approximation import SelectSettings, choose, inconsistency, refine
from rsa.contract import Run, unpack
from rsa.core.device import generator, place, seeded
from rsa.data.slices import Example, Slice
from rsa.evidential import EvidentialUNet, predict
from rsa.finetune import NothingAccepted, finetune_by_batch, finetune_centralized
from rsa.profiles import load_settings


def strips(*rows):
    return torch.tensor([[[mark == "#" for mark in row]] for row in rows])


def test_refinement_is_the_papers_expression_on_rescaled_uncertainty():
    masks, u = torch.rand(5, 9, 9, generator=generator(0)) > 0.7, 3 + 2 * torch.rand(5, 9, 9, generator=generator(1))
    for mask, doubt, ours in zip(masks, u, refine(masks, u, 0.6), strict=True):
        assert torch.equal(ours, (((doubt - doubt.min()) / (doubt.max() - doubt.min()) > 0.6) ^ mask) | mask)


def test_an_empty_mask_or_a_flat_uncertainty_does_not_grow():
    masks, u = strips("....", ".#.."), torch.tensor([[[0, 1, 2, 3]], [[5, 5, 5, 5]]]).float()
    assert torch.equal(refine(masks, u, 0), masks)


@pytest.mark.parametrize(
    ("rows", "r"),
    [(("##..",) * 3, 0), (("###.", "####", ".##."), 0.5), (("##..", "##..", "...."), 1), (("....",) * 3, math.inf)],
)
def test_consistency_counts_all_three_masks(rows, r):
    assert inconsistency(strips(*rows)) == r


@pytest.mark.parametrize(("pair", "sample", "label"), [("least_uncertain", 2, ".###.#"), ("union", 1, "######")])
def test_the_most_consistent_edge_is_chosen_before_refinement(pair, sample, label):
    empty, poor = strips(*["......"] * 3), strips("#.....", "##....", "###...")
    masks = torch.stack([empty, poor, strips("####..", ".####.", ".###..")])
    u = torch.zeros(3, 3, 1, 6)
    u[1], u[2, :, 0, 5] = ~masks[1], torch.tensor([0, 3, 1])  # refined, the poor edge's masks would agree perfectly
    u[2, 0] = 1
    images = torch.arange(9, dtype=torch.uint8).view(3, 3, 1, 1).expand(3, 3, 1, 6)
    best = choose(images, masks, u, SelectSettings(t_un=0.2, t_r=0.5, pair=pair))
    assert (best.edge, best.sample, best.r) == (2, sample, pytest.approx(0.4))
    assert torch.equal(best.label, strips(label)) and (255 * best.image).round().unique() == 6 + sample


def test_the_advised_threshold_would_accept_something():
    assert "select_t_r=0.51" in str(NothingAccepted(torch.tensor([0.5, 1, math.inf]), 0.3))
    assert "select_t_r" not in str(NothingAccepted(torch.tensor([1, math.inf]), 0.3))


@pytest.fixture
def stream():
    images = torch.rand(12, 1, 16, 16, generator=generator(0))
    target = [Slice(image, "case", index, (1, 1, 1)) for index, image in enumerate(images)]
    pairs = {i: (Example(image, image > 0.5), Example(image * 0, image > 0.5)) for i, image in enumerate(images)}
    with seeded(0):
        model = place(EvidentialUNet((4, 8)))
    return (
        model,
        target,
        pairs,
        Run(load_settings("smoke", batch_mode_batch_size=4, batch_mode_min_images=1), 0, (16, 16), None, "batch"),
    )


def by_batch(model, target, pairs, run):
    how = (run.window, run.settings.finetune_augment, run.settings.loss, run.settings.batch_mode, run.seed)
    adapted = unpack(finetune_by_batch(model, target, pairs, *how), model)
    return adapted.models["segmenter"], adapted.online


def test_batch_mode_steps_once_a_batch_and_then_predicts_it(stream):
    model, target, pairs, run = stream
    calls = []
    model.register_forward_hook(lambda module, inputs, _: calls.append((module.training, len(inputs[0]))))
    model, online = by_batch(model, target, pairs, run)
    assert calls == [(True, 4), (True, 4), (False, 4)] * 3
    final = predict(model, [each.image for each in target])[0]
    assert sum(torch.allclose(a.float(), b, atol=1e-4) for a, b in zip(online, final, strict=True)) == 4


def test_batch_mode_owes_nothing_to_later_batches_and_skips_empty_ones(stream):
    model, target, pairs, run = stream
    first = torch.randperm(12, generator=generator("arrival", 0))[:4].tolist()
    _, everything = by_batch(model, target, pairs, run)
    model, only_first = by_batch(model, target, {index: pairs[index] for index in first}, run)
    assert {i for i in range(12) if torch.equal(everything[i], only_first[i])} == set(first)
    assert model.unet.down[0][1].num_batches_tracked == 2  # one step: the source-like half, then the target half


def test_centralized_batches_are_half_target_and_half_generated(stream):
    model, _, pairs, run = stream
    settings, generated = run.settings, []
    model.register_forward_hook(lambda _, inputs, __: generated.append((inputs[0].amax((1, 2, 3)) == 0).float().mean()))
    finetune_centralized(
        model, list(pairs.values()), run.window, settings.finetune_augment, settings.loss, settings.finetune, 0
    )
    assert generated == [0.5] * settings.finetune.steps


def test_batch_mode_keeps_the_statistics_of_the_target_images(stream):
    model, target, pairs, run = stream
    first_norm, seen = model.unet.down[0][1], []
    first_norm.register_forward_hook(lambda norm, inputs, _: seen.append(inputs[0]) if norm.training else None)
    model, _ = by_batch(model, target, pairs, run)
    generated, real = (each.float() for each in seen[-2:])
    assert generated[..., 1:-1, 1:-1].std((2, 3)).max() < 1e-6, "the fixture's generated images are flat"
    assert torch.allclose(model.unet.down[0][1].running_mean, real.mean((0, 2, 3)), atol=1e-3)
