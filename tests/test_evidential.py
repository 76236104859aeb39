import math

import numpy as np
import pytest
import torch
from monai.losses import DiceLoss
from scipy import special, stats
from torch.nn import functional as F

from rsa.evidential import (
    NIG,
    EvidentialUNet,
    Logits,
    entropy,
    evidential_loss,
    hard_labels,
    nig_loss,
    probabilities,
    segmentation_loss,
    uncertainty_loss,
)
from rsa.profiles import load_settings


@pytest.fixture
def nig():
    logit, omega, alpha, beta = torch.rand(4, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return NIG(8 * logit - 4, 0.01 + 20 * omega, 1.01 + 19 * alpha, 0.2 + beta)


def test_density_is_a_normal_times_an_inverse_gamma(nig):
    expected = stats.norm(nig.gamma, (0.3 / nig.omega).sqrt()).logpdf(0.4)
    expected += stats.invgamma(nig.alpha, scale=nig.beta).logpdf(0.3)
    assert np.allclose(nig.log_density(torch.tensor(0.4), torch.tensor(0.3)), expected, atol=1e-5)


@pytest.mark.parametrize("y", [0.0, 1.0])
def test_likelihood_is_students_t(nig, y):
    scale = (nig.beta * (1 + nig.omega) / (nig.omega * nig.alpha)).sqrt()
    assert np.allclose(nig_loss(nig, torch.tensor(y)), -stats.t(2 * nig.alpha, nig.gamma, scale).logpdf(y))


def test_uncertainty_is_the_variance_of_the_mean(nig):
    assert np.allclose(nig.uncertainty, stats.invgamma(nig.alpha, scale=nig.beta).mean() / nig.omega.numpy())


def test_losses_by_hand():
    nig, y = NIG(*torch.tensor([[0.0, 0], [2, 2], [3, 3], [1, 1]]).view(4, 1, 1, 1, 2)), torch.tensor([[[[1.0, 0]]]])
    assert segmentation_loss(nig, y) == pytest.approx(math.log(2) + 1 - 2 / 3)
    assert uncertainty_loss(nig, y, 0.1) - uncertainty_loss(nig, y, 0) == pytest.approx(0.1 * 0.5 * 7, rel=1e-5)


@pytest.mark.parametrize("bias", [-1e3, 1e3])
def test_a_saturated_head_stays_finite_and_in_range_under_bf16(bias):
    model, images = EvidentialUNet((4, 8)), torch.rand(2, 1, 15, 21, generator=torch.Generator().manual_seed(0))
    torch.nn.init.constant_(model.head.bias, bias)
    with torch.autocast("cpu", torch.bfloat16):
        nig, loss = model(images), evidential_loss(model, load_settings("paper").loss, images, images.round())
    loss.backward()
    assert all(part.dtype == torch.float32 and part.shape == images.shape for part in nig)
    assert 0 < nig.omega.min() <= nig.omega.max() <= 20 and 1 < nig.alpha.min() <= nig.alpha.max() <= 20
    assert nig.uncertainty.isfinite().all() and all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("classes", [1, 3])
def test_a_segmenters_logits_are_a_softmax_with_the_background_at_zero(classes):
    logit = 6 * torch.randn(2, classes, 5, 7, generator=torch.Generator().manual_seed(0))
    logit[0, 0, 0, :2] = torch.tensor([-200, 200])
    p = special.softmax(np.insert(logit.double().numpy(), 0, 0, axis=1), axis=1)
    assert np.allclose(probabilities(logit), p[:, 1:], atol=1e-6)
    assert np.allclose(entropy(logit)[:, 0], stats.entropy(p, axis=1), atol=1e-5)
    assert np.array_equal(hard_labels(logit), p.argmax(1)[:, None] == np.arange(1, classes + 1)[:, None, None])


@pytest.mark.parametrize("classes", [1, 3])
def test_eq_3_is_pytorchs_cross_entropy_plus_monais_dice(classes):
    random = torch.Generator().manual_seed(0)
    logit = torch.randn(2, classes, 5, 7, generator=random)
    indices = torch.randint(classes + 1, (2, 5, 7), generator=random)
    full, y = torch.cat([torch.zeros(2, 1, 5, 7), logit], dim=1), F.one_hot(indices).movedim(-1, 1).float()
    dice = DiceLoss(include_background=False, softmax=True, smooth_nr=1, smooth_dr=1, batch=True)
    torch.testing.assert_close(
        segmentation_loss(Logits(logit), y[:, 1:]), F.cross_entropy(full, indices) + dice(full, y)
    )
