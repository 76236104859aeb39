import math

import numpy as np
import pytest
import torch
from scipy import stats

from rsa.evidential import NIG, EvidentialUNet, evidential_loss, nig_loss, segmentation_loss, uncertainty_loss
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
    nig, y = NIG(*torch.tensor([[0.0, 0], [2, 2], [3, 3], [1, 1]])), torch.tensor([1.0, 0])
    assert segmentation_loss(nig, y) == pytest.approx(math.log(2) + 1 - 2 / 3)
    assert uncertainty_loss(nig, y, 0.1) - uncertainty_loss(nig, y, 0) == pytest.approx(0.1 * 0.5 * 7, rel=1e-5)


@pytest.mark.parametrize("bias", [-1e3, 1e3])
def test_a_saturated_head_stays_finite_and_in_range_under_bf16(bias):
    model, images = EvidentialUNet((4, 8)), torch.rand(2, 1, 15, 21, generator=torch.Generator().manual_seed(0))
    torch.nn.init.constant_(model.head.bias, bias)
    with torch.autocast("cpu", torch.bfloat16):
        nig, loss = model(images), evidential_loss(model, load_settings("paper").loss, images, images.round())
    loss.backward()
    assert all(each.dtype == torch.float32 and each.shape == images.shape for each in nig)
    assert 0 < nig.omega.min() <= nig.omega.max() <= 20 and 1 < nig.alpha.min() <= nig.alpha.max() <= 20
    assert nig.uncertainty.isfinite().all() and all(each.grad.isfinite().all() for each in model.parameters())
