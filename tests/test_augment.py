"""Training batches with several classes, and where left and right differ."""

import pytest
import torch

from rsa.core.device import generator
from rsa.data.augment import AugmentSettings, Sampler, augment
from rsa.data.slices import Example


@pytest.mark.parametrize("window", [(32, 32), (48, 96)])
def test_where_mirroring_is_unsafe_no_view_holds_a_second_or_a_swapped_kidney(window):
    label = torch.zeros(2, 32, 32, dtype=torch.bool)
    label[0, 12:20, 2:8], label[1, 12:20, 24:30] = True, True
    example = Example(0.5 * label[:1] + label[1:], label)

    def faults(mirror):
        settings = AugmentSettings(mirror=mirror, rotation=15, scale=1.3, shift=0.4)
        images, labels = augment([example] * 60, window, settings, generator(0))
        count = 0
        for image, (left, right) in zip(images, labels, strict=True):
            columns = [mask.nonzero()[:, 1] for mask in (left, right, image[0] > 0.9)]
            count += any(len(found) and found.max() - found.min() > 12 for found in columns)
            count += bool(left.any() and right.any() and columns[0].max() > columns[1].min())
        return count

    assert faults(mirror=False) == 0 < faults(mirror=True)


def test_windows_look_at_a_small_class_as_often_as_at_a_large_one():
    label = torch.zeros(3, 100, 100, dtype=torch.bool)
    label[0, :40, :40], label[2, 80:83, 80:83] = True, True
    _, labels = augment([Example(label[:1].float(), label)] * 300, (16, 16), AugmentSettings(), generator(0))
    assert labels.flatten(2).any(2).float().mean(0).tolist() == pytest.approx([0.5, 0, 0.5], abs=0.1)


@pytest.mark.parametrize(("healthy", "shares"), [(20, [0.3, 0, 0.3]), (0, [0.5, 0, 0.5])])
def test_a_class_in_one_slice_is_drawn_as_often_as_a_class_in_many(healthy, shares):
    common, rare, empty = (
        torch.tensor(held).bool().view(3, 1, 1).expand(3, 4, 4) for held in ([1, 0, 0], [0, 0, 1], [0, 0, 0])
    )
    examples = [Example(torch.zeros(1, 4, 4), label) for label in [common] * 30 + [rare] + [empty] * healthy]
    _, labels = Sampler(examples, (4, 4), AugmentSettings(), tumour_share=0.6)(600, generator(0))
    assert labels.flatten(2).any(2).float().mean(0).tolist() == pytest.approx(shares, abs=0.07)
