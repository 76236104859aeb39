import math

import pytest
import torch

from rsa.approximation import SelectSettings, choose, inconsistency, refine, segment_generations, select
from rsa.contract import Run, unpack
from rsa.core.device import generator, place, seeded
from rsa.core.messages import RSAError
from rsa.data.batches import arrivals
from rsa.data.slices import Example, Slice
from rsa.evidential import EvidentialUNet, Logits, norm_layers, predict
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


def indexed(*rows):
    return torch.tensor([[[int(mark) for mark in row]] for row in rows], dtype=torch.uint8)


@pytest.mark.parametrize("seed", range(5))
def test_an_uncertain_pixel_joins_a_nearest_class_and_no_other_pixel_changes(seed):
    random = generator(seed)
    mask = torch.randint(1, 4, (12, 17), generator=random) * (torch.rand(12, 17, generator=random) < 0.05)
    uncertain = torch.rand(12, 17, generator=random) < 0.5
    refined, marked = refine(mask, uncertain.float(), 0.2), mask.nonzero()
    joining = uncertain & (mask == 0)
    assert torch.equal(refined[~joining], mask[~joining])
    for pixel in joining.nonzero():
        distances = (marked - pixel).square().sum(1)
        assert refined[tuple(pixel)] in mask[mask > 0][distances == distances.min()]


@pytest.mark.parametrize(
    ("rows", "r"),
    [
        (("1122",) * 3, 0),
        (("1122", "1122", "2211"), 1),
        (("1130", "1120", "1122"), 0.5),
        (("1113",) + ("1110",) * 2, 0.25),
    ],
)
def test_masks_agree_only_where_they_give_the_same_class(rows, r):
    assert inconsistency(indexed(*rows)) == r


@pytest.mark.parametrize(("pair", "label"), [("least_uncertain", "112200"), ("union", "113313")])
def test_a_pseudo_label_has_a_mask_for_every_class_and_one_class_a_pixel(pair, label):
    masks, u = indexed("112200", "123013", "113330")[None], torch.zeros(1, 3, 1, 6)
    masks[0, 1, 0, 3] = 3  # the second sample is now the largest, and breaks the tie in the fifth pixel
    settings = SelectSettings(t_un=0.2, t_r=1, pair=pair)
    best = choose(torch.zeros_like(masks), masks, u, settings, classes=4)
    assert torch.equal(best.label, indexed(label) == torch.arange(1, 5).view(4, 1, 1))
    with pytest.raises(RSAError, match="class 3"):
        choose(torch.zeros_like(masks), masks, u, settings)


@pytest.mark.parametrize("classes", [1, 3])
def test_generations_are_segmented_into_class_indices_and_stored_by_class(classes):
    def by_grey_level(images):
        wanted = torch.arange(1, classes + 1, device=images.device).view(1, -1, 1, 1)
        return Logits(10 - 20 * (255 * images - wanted).abs().clamp(max=1))

    images = torch.randint(classes + 1, (2, 1, 1, 4, 5), generator=generator(0)).byte().expand(2, 2, 3, 4, 5)
    masks, u = segment_generations(by_grey_level, images)
    assert torch.equal(masks.byte(), images) and u.shape == images.shape
    assert (masks.dtype == torch.bool) == (classes == 1)
    stored = select(by_grey_level, images, SelectSettings(t_un=1, t_r=0), classes)
    assert torch.equal(stored["label/1"], images[1, 0, 0] == torch.arange(1, classes + 1).view(-1, 1, 1))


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


def first_norm(model):
    return next(iter(norm_layers(model).values()))


def by_batch(model, target, pairs, run):
    distortion, loss, stepping = run.settings.finetune_augment, run.settings.loss, run.settings.batch_mode
    adapted = unpack(finetune_by_batch(model, target, pairs, run.window, distortion, loss, stepping, run.seed), model)
    return adapted.models["segmenter"], adapted.online


def test_batch_mode_predicts_each_batch_after_its_step(stream):
    model, target, pairs, run = stream
    model, online = by_batch(model, target, pairs, run)
    final = predict(model, [slice_.image for slice_ in target])[0]
    same = {index for index in range(12) if torch.allclose(online[index].float(), final[index], atol=1e-4)}
    assert same == set(arrivals(12, 4, run.seed)[-1]), "the last batch alone was predicted by the final model"


def test_batch_mode_owes_nothing_to_later_batches_and_skips_empty_ones(stream):
    model, target, pairs, run = stream
    first = arrivals(12, 4, run.seed)[0]
    _, everything = by_batch(model, target, pairs, run)
    model, only_first = by_batch(model, target, {index: pairs[index] for index in first}, run)
    assert {i for i in range(12) if torch.equal(everything[i], only_first[i])} == set(first)
    final = predict(model, [slice_.image for slice_ in target])[0]
    assert all(torch.allclose(a.float(), b, atol=1e-4) for a, b in zip(only_first, final, strict=True))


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
    seen = []
    first_norm(model).register_forward_hook(lambda norm, inputs, _: seen.append(inputs[0]) if norm.training else None)
    model, _ = by_batch(model, target, pairs, run)
    generated, real = (inputs.float() for inputs in seen[-2:])
    assert generated[..., 1:-1, 1:-1].std((2, 3)).max() < 1e-6, "the fixture's generated images are flat"
    assert torch.allclose(first_norm(model).running_mean, real.mean((0, 2, 3)), atol=1e-3)
