"""One training step of each of the paper's real networks, on a small window to spare the memory."""

import numpy as np
import pytest
import torch

import rsa
from rsa.controlnet import Translator, train_controlnet, translate
from rsa.core.device import generator, place, seeded
from rsa.core.loop import fit
from rsa.core.store import Store
from rsa.data.cohort import open_labelled
from rsa.data.grid import choose_grid
from rsa.data.intensity import stretched
from rsa.data.phantom import patient
from rsa.data.scans import reoriented
from rsa.data.slices import Example
from rsa.data.source import read_source
from rsa.diffusion import make_denoiser, train_ddpm
from rsa.edges import source_edges
from rsa.evidential import EvidentialUNet, train_segmenter
from rsa.methods import PARTS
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


@pytest.mark.slow
def test_the_ddpm_and_the_controlnet_take_a_step_and_sample(settings):
    ddpm = train_ddpm(*data(settings), settings.denoiser, settings.ddpm, 0)
    with seeded("ddpm", 0):
        assert {"conv_in.weight", "conv_out.weight"} <= moved(make_denoiser(settings.denoiser), ddpm)
    trained = train_controlnet(ddpm, *data(settings), settings.source_edges, settings.denoiser, settings.controlnet, 0)
    model = Translator(settings.denoiser, settings.controlnet.edge_widths, ddpm, settings.controlnet.edge_encoder)
    changed = moved(model, trained)
    assert "links.0.weight" in changed and not any(name.startswith("locked.") for name in changed)
    model.load_state_dict(trained)
    images = translate(place(model), IMAGE[None].round(), torch.randn(1, 2, 32, 32, generator=generator(1)), steps=2)
    assert images.isfinite().all() and images.std() > 0


@pytest.mark.cuda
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


def test_the_edge_encoder_is_the_authors_at_full_resolution():
    with torch.device("meta"):
        model = PARTS["translator"].build(load_settings("paper"))
        assert model.hint(torch.zeros(1, 1, 320, 320)).shape == (1, 128, 320, 320)
    assert sum(isinstance(module, torch.nn.Conv2d) for module in model.edge_encoder.modules()) == 8
    assert round(sum(parameter.numel() for parameter in model.edge_encoder.parameters()) / 1e6, 2) == 0.64


def test_each_slice_is_stretched_by_itself_whatever_padding_it_has():
    clean = reoriented(patient("ana", "ceT1")[0]).astype(np.float32)
    low, high = clean.min((1, 2), keepdims=True), clean.max((1, 2), keepdims=True)
    padded = np.pad(clean, [(1, 0), (8, 8), (8, 8)], constant_values=-1024)
    assert np.allclose(stretched(padded)[1:, 8:-8, 8:-8], (clean - low) / (high - low), atol=1e-6)
    assert not stretched(padded)[0].any()


def test_real_source_edges_are_as_dense_as_the_authors(real_dicom, tmp_path):
    rsa.convert(real_dicom / "vs-seg-001-t1", tmp_path / "cohort", roi="TV")
    paper, cohort = load_settings("paper"), open_labelled(tmp_path / "cohort")
    _, source, _ = read_source(*cohort, paper.grid, None, Store(tmp_path / "work"))
    marked = [example for example in source.examples if example.label.any()]
    edges = torch.stack([source_edges(*example, paper.source_edges, generator(0)) for example in marked])
    assert len(marked) == 14 and float(edges.mean()) == pytest.approx(0.068, rel=0.2)
