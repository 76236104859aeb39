"""One training step of each of the paper's real networks, on a small window to spare the memory."""

import pytest
import torch

import rsa
from rsa.controlnet import Translator, train_controlnet, translate
from rsa.core.device import generator, place, seeded
from rsa.core.loop import fit
from rsa.data.grid import choose_grid
from rsa.data.slices import Example
from rsa.diffusion import make_denoiser, train_ddpm
from rsa.evidential import EvidentialUNet, train_segmenter
from rsa.profiles import load_settings

ONE_STEP = {
    f"{stage}_{name}": n
    for stage in ("ddpm", "controlnet", "segmenter")
    for name, n in (("steps", 1), ("batch_size", 2))
}
IMAGE = torch.rand(1, 32, 32, generator=generator(0))


@pytest.fixture(params=["paper", "gpu"])
def settings(request):
    return load_settings(request.param, **ONE_STEP)


def data(settings):
    return [Example(IMAGE, IMAGE > 0.8)], (32, 32), settings.source_augment


def moved(before, after):
    assert all(tensor.isfinite().all() for tensor in after.values())
    return {name for name, tensor in before.named_parameters() if not torch.equal(tensor, after[name])}


def test_the_paper_profile_has_the_papers_sizes():
    paper = load_settings("paper")
    with torch.device("meta"):
        denoiser, segmenter = make_denoiser(paper.denoiser), EvidentialUNet(paper.segmenter.widths)
    assert round(denoiser.num_parameters() / 1e6) == 114  # diffusers' standard DDPM
    assert denoiser.config.down_block_types[4] == "AttnDownBlock2D"
    assert round(sum(parameter.numel() for parameter in segmenter.parameters()) / 1e6) == 31  # the original U-Net
    assert choose_grid([(448, 448)], [(0.47, 0.47)], paper.grid).window == (320, 320)
    assert (paper.ddpm.epochs, paper.controlnet.epochs, paper.segmenter.epochs, paper.sampler.steps) == (
        400,
        100,
        100,
        50,
    )
    assert (paper.target_edges.n, paper.select.t_un, paper.select.t_r) == (2, 0.2, 0.3)


def test_the_segmenter_takes_a_step(settings):
    trained = train_segmenter(*data(settings), settings.loss, settings.segmenter, 0)
    with seeded("segmenter", 0):
        assert {"head.weight", "unet.down.0.0.weight"} <= moved(EvidentialUNet(settings.segmenter.widths), trained)


def test_the_ddpm_and_the_controlnet_take_a_step_and_sample(settings):
    ddpm = train_ddpm(*data(settings), settings.denoiser, settings.ddpm, 0)
    with seeded("ddpm", 0):
        assert {"conv_in.weight", "conv_out.weight"} <= moved(make_denoiser(settings.denoiser), ddpm)
    trained = train_controlnet(ddpm, *data(settings), settings.source_edges, settings.denoiser, settings.controlnet, 0)
    model = Translator(settings.denoiser, settings.controlnet.edge_widths, ddpm)
    changed = moved(model, trained)
    assert "links.0.weight" in changed and not any(name.startswith("locked.") for name in changed)
    model.load_state_dict(trained)
    images = translate(place(model), IMAGE[None].round(), torch.randn(1, 2, 32, 32, generator=generator(1)), steps=2)
    assert images.isfinite().all() and images.std() > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a run at 320 x 320 needs a CUDA card")
def test_on_a_gpu_the_papers_losses_fall(study, tmp_path, monkeypatch):
    curves = {}
    for module in ("evidential", "diffusion"):
        monkeypatch.setattr(f"rsa.{module}.fit", lambda *args, **kw: curves.update({kw["label"]: fit(*args, **kw)}))
    # The DDPM is stopped early, so that what the ControlNet has left to learn stands out from the noise.
    steps = {"segmenter_steps": 100, "ddpm_steps": 40, "controlnet_steps": 200, "method": "rsa"}
    rsa.train(
        study / "source", tmp_path / "bundle", profile="paper", ddpm_batch_size=4, controlnet_batch_size=4, **steps
    )
    assert set(curves) == {"segmenter", "ddpm", "controlnet"}
    for losses in curves.values():
        quarter = len(losses) // 4
        assert sum(losses[-quarter:]) < sum(losses[:quarter])
