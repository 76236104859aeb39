"""Every shortcut gives the plain answer, and running out of memory is survived or explained. No test times anything."""

import json
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rsa
from rsa.approximation import generate
from rsa.controlnet import train_controlnet
from rsa.core.cuda_graph import repays_compiling
from rsa.core.device import device, generator, place
from rsa.data.cohort import open_cohort
from rsa.data.slices import Example, to_slices
from rsa.diffusion import train_ddpm
from rsa.evidential import EvidentialUNet, predict, train_segmenter
from rsa.methods import PARTS, load_grid, load_models
from rsa.plus.painter import paint
from rsa.profiles import load_settings, settings_of
from rsa.verbs import cli, peer
from rsa.verbs.benchmark import plainly

pytestmark = pytest.mark.slow

IMAGES = torch.rand(6, 1, 16, 16, generator=generator(0))
EXAMPLES = [Example(image, image > 0.7) for image in IMAGES]


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp32", 1e-4)])
def test_trained_networks_give_the_plain_output(study, bundle, plus_bundle, monkeypatch, precision, tolerance):
    monkeypatch.setenv("RSA_PRECISION", precision)
    models = load_models(bundle, ["segmenter", "translator"], settings_of(bundle)) | load_models(
        plus_bundle, ["painter"], settings_of(plus_bundle)
    )
    slices = to_slices(open_cohort(study / "source")["source-00"], load_grid(bundle))[10:18]
    settings = settings_of(bundle)

    def outputs():
        return [
            generate(models["translator"], slices, settings.target_edges, settings.sampler, 0)["images"] / 255,
            paint(models["painter"], slices, settings.vote.edge_shares, settings.vote.steps, 0),
            torch.stack(predict(models["segmenter"], [section.image for section in slices])[0]),
        ]

    ours = outputs()
    with plainly(models):
        assert max((one - other).abs().mean() for one, other in zip(ours, outputs(), strict=True)) < tolerance


def trained(**changes):
    """A DDPM, its ControlNet and a segmenter after two steps."""
    short = {
        f"{n}_{k}": v for n in ("ddpm", "controlnet", "segmenter") for k, v in (("steps", 2), ("optimiser", "sgd"))
    }
    settings = load_settings("smoke", **short, **changes)
    data = EXAMPLES, (16, 16), settings.source_augment
    ddpm = train_ddpm(*data, settings.denoiser, settings.ddpm, 0)
    controlnet = train_controlnet(ddpm, *data, settings.source_edges, settings.denoiser, settings.controlnet, 0)
    return controlnet, train_segmenter(*data, settings.loss, settings.segmenter, 0)


def test_several_passes_train_what_one_does(monkeypatch):
    monkeypatch.setenv("RSA_PRECISION", "fp32")
    torch.testing.assert_close(trained(ddpm_passes=3, controlnet_passes=99), trained(), atol=1e-6, rtol=0)


def test_compiled_steps_train_and_translate_what_plain_ones_do(study, bundle, tmp_path, monkeypatch):
    """The graphs are traced as on a GPU, whole, and then run without generating code for them."""
    monkeypatch.setenv("RSA_PRECISION", "fp32")
    graphs, scan = [], open_cohort(study / "target")["target-00"]

    def generations(name):
        rsa.adapt(bundle, scan, tmp_path / name / "out", finetune_steps=1)
        images = [load_file(path)["images"] for path in tmp_path.glob(f"{name}/rsa-work/generate*")]
        assert images
        return torch.stack(images).sort(dim=0).values  # the stages' names differ, so their order does

    expected = trained(), generations("plain")
    monkeypatch.setenv("RSA_COMPILE", "yes")
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    torch.testing.assert_close(trained(), expected[0], atol=1e-6, rtol=0)
    count = len(graphs)
    torch.testing.assert_close(generations("compiled"), expected[1], atol=1, rtol=0)
    assert 3 <= count < len(graphs)
    stages = sorted(tmp_path.glob("compiled/rsa-work/*.safetensors"))
    rsa.adapt(bundle, scan, tmp_path / "compiled/again", finetune_steps=1)
    assert sorted(tmp_path.glob("compiled/rsa-work/*.safetensors")) == stages, "compiling renames no stage"


def test_the_segmenter_compiles_as_one_graph():
    images = IMAGES.to(device())
    model = place(EvidentialUNet((4, 8)))
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


def test_on_a_gpu_only_long_jobs_are_compiled(monkeypatch):
    monkeypatch.setattr("rsa.core.cuda_graph.device", lambda: torch.device("cuda"))
    paper, gpu = load_settings("paper"), load_settings("gpu")
    with torch.device("meta"):
        large, small = (PARTS["translator"].build(each) for each in (paper, gpu))
    assert repays_compiling(large, 1493 * 300 * 320**2) and not repays_compiling(large, 5 * 300 * 320**2)
    assert not repays_compiling(small, gpu.controlnet.steps * gpu.controlnet.batch_size * gpu.grid.window_pixels)


@pytest.fixture
def small_memory(monkeypatch):
    """Have the segmenter run out of memory on more images than some number."""
    monkeypatch.setattr("rsa.core.device._BATCH_PIXELS", {device().type: 2**21})
    real = EvidentialUNet.forward

    def limit(images):
        def forward(self, batch):
            if len(batch) > images:
                raise torch.OutOfMemoryError
            return real(self, batch)

        monkeypatch.setattr(EvidentialUNet, "forward", forward)

    return limit


def test_inference_lowers_its_batch_and_goes_on(study, bundle, small_memory, capsys, monkeypatch):
    monkeypatch.setenv("RSA_PRECISION", "fp32")
    expected = rsa.segment(bundle, study / "source")
    small_memory(5)
    assert rsa.evaluate(rsa.segment(bundle, study / "source"), expected).patient.dice > 99.9
    assert capsys.readouterr().err.count("ran out of memory") == 3, "28, 14 and 7 fail, and only once"
    small_memory(0)
    with pytest.raises(rsa.RSAError, match="even one slice"):
        rsa.segment(bundle, study / "source")


def test_training_names_the_setting_to_change(study, bundle, tmp_path, small_memory, refusal, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    small_memory(5)
    train = ("train", study / "source", "--out", tmp_path / "out", "--profile", "smoke", "--method", "rsa")
    assert "lower segmenter_batch_size" in refusal(*train)
    assert "lower stream_batch_size" in refusal(
        "adapt", bundle.folder, study / "target", "--out", tmp_path / "out", "--method", "tent"
    )
    monkeypatch.setattr("rsa.diffusion.diffusion_loss", too_large)
    assert "raise ddpm_passes" in refusal(*train, "--set", "segmenter_batch_size=2", "--set", "segmenter_steps=1")


def test_the_benchmark_reports_every_stage_beside_its_baseline(monkeypatch, capsys):
    monkeypatch.setattr(rsa, "benchmark", partial(rsa.benchmark, shape=(64, 64, 3)), raising=False)
    assert cli.main(["benchmark", "--profile", "smoke", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    names = " ".join(each["stage"] for each in result["stages"])
    assert all(
        word in names for word in ("read", "edges", "ddpm", "controlnet", "translate", "select", "finetune", "score")
    )
    assert all(each["ratio"] == each["plain"]["seconds"] / each["ours"]["seconds"] > 0 for each in result["stages"])
    assert result["processor"] and all(each["ours"]["gigabytes"] > 0 for each in result["stages"])

    beside_monai = [each["stage"] for each in result["stages"] if each["peer"]]
    assert beside_monai == ["train generalist", "segment a scan (RSA+)"]


def test_the_peer_puts_its_mask_back_where_the_tumour_is(tmp_path):
    class Bright(torch.nn.Module):
        def forward(self, slabs):
            return 20 * (slabs[:, :1] - 0.5)

    voxels = np.zeros((40, 30, 4), np.float32)
    voxels[4:16, 18:28, 1:3] = 1
    nib.save(nib.Nifti1Image(voxels, np.diag([-1.0, 1, 2, 1])), tmp_path / "scan.nii")
    mask = peer.segment(Bright(), tmp_path / "scan.nii", 1.5, views=4)[0].numpy()
    assert mask.shape == voxels.shape and (mask != voxels).sum() < 0.15 * voxels.sum()
