import pytest
import torch

from rsa import RSAError
from rsa.device import generator, place
from rsa.loop import Muon, fit
from rsa.settings import load_settings


def test_muon_agrees_with_pytorchs_on_a_matrix():
    kernel = torch.zeros(16, 24, 1, 1, requires_grad=True)
    matrix = torch.zeros(16, 24, requires_grad=True)
    optimisers = Muon([kernel], 0.1), torch.optim.Muon([matrix], 0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for step in range(3):
        matrix.grad = torch.randn(16, 24, generator=generator(step))
        kernel.grad = matrix.grad.clone().view_as(kernel)
        for optimiser in optimisers:
            optimiser.step()
    assert (kernel.view_as(matrix) - matrix).norm() < 0.05 * matrix.norm()


def test_a_loss_that_is_not_finite_stops_before_it_spoils_the_weights():
    model = place(torch.nn.Linear(1, 1))
    with pytest.raises(RSAError, match="ddpm_learning_rate"):
        fit(
            model,
            lambda *_: [torch.ones(1)],
            lambda x: model(x).sum() / 0,
            load_settings("smoke").ddpm,
            steps=2,
            seed=0,
            label="ddpm",
        )
    assert model.weight.isfinite().all()
