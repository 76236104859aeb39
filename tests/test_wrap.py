"""A network from another toolkit: the same masks before adapting, every method on it, and its weights back again."""

import json
import shutil
from copy import deepcopy

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms
from monai.inferers import SliceInferer
from monai.losses import DiceCELoss
from monai.networks import nets
from safetensors.torch import load_file
from torch import nn

import rsa
from rsa.core.device import seeded
from rsa.data.phantom import patient
from rsa.data.scaling import Z_SCORES, as_scaling, scaled_as
from rsa.methods import BASELINES
from rsa.metrics import dice
from rsa.verbs import cli

pytestmark = pytest.mark.slow

UNET = {"spatial_dims": 2, "in_channels": 1, "out_channels": 2, "channels": [8, 16, 32], "strides": [2, 2]}
HOW = {"classes": ["tumour"], "pixel_mm": 1.4, "intensity": "z-score", "axes": "RA", "profile": "smoke"}
PREPARE = transforms.Compose(
    [
        transforms.LoadImaged(["image", "label"], ensure_channel_first=True),
        transforms.Orientationd(["image", "label"], "RAS", labels=None),
        transforms.NormalizeIntensityd("image"),
    ]
)


def prepared(folder, case):
    return PREPARE({"image": folder / "images" / f"{case}.nii.gz", "label": folder / "labels" / f"{case}.nii.gz"})


def trained(network, study, steps=120):
    """By MONAI's own pipeline, on every second pixel of the source's slices with tumour."""
    pairs = [prepared(study / "source", f"source-0{number}") for number in range(2)]
    images, labels = (torch.cat([pair[key].as_tensor().movedim(-1, 0) for pair in pairs]) for key in ("image", "label"))
    ill = labels.flatten(1).any(1)
    images, labels = images[ill][..., ::2, ::2], labels[ill][..., ::2, ::2]
    optimiser, loss = torch.optim.Adam(network.parameters(), 0.01), DiceCELoss(to_onehot_y=True, softmax=True)
    for step in range(steps):
        optimiser.zero_grad()
        loss(network(images[step % 3 :: 3]), labels[step % 3 :: 3]).backward()
        optimiser.step()
    return network.eval()


def unet(norm="batch"):
    with seeded("theirs"):
        return nets.UNet(**UNET, norm=norm, num_res_units=1)


@pytest.fixture(scope="module")
def network(study):
    return trained(unet(), study)


@pytest.fixture(scope="module")
def wrapped(network, tmp_path_factory):
    return rsa.wrap(network, tmp_path_factory.mktemp("wrapped") / "bundle", **HOW)


@pytest.mark.parametrize(
    ("text", "theirs"),
    [
        ("z-score", transforms.NormalizeIntensity()),
        ("z-score-nonzero", transforms.NormalizeIntensity(nonzero=True)),
        ("min-max", transforms.ScaleIntensity()),
        ("percentiles:1,99", transforms.ScaleIntensityRangePercentiles(1, 99, 0, 1, clip=True)),
        ("window:-10,40", transforms.ScaleIntensityRange(-10, 40, 0, 1, clip=True)),
    ],
)
def test_each_scaling_is_monais(text, theirs):
    voxels = np.pad(np.random.default_rng(0).exponential(20, (4, 9, 11)), 2).astype(np.float32)
    black, white = Z_SCORES if text.startswith("z") else (0, 1)
    whole, by_slice = (black + (white - black) * scaled_as(voxels, as_scaling(text, each)) for each in (False, True))
    assert np.allclose(whole, theirs(voxels.copy()), atol=1e-4)
    assert np.allclose(by_slice[3], theirs(voxels[3].copy()), atol=1e-4)


@pytest.mark.parametrize("stored", ["LPS", "SAR"])
@pytest.mark.parametrize("tile", [None, (48, 48)])
def test_before_adapting_the_masks_are_monais_however_the_scan_is_stored(network, stored, tile, study, tmp_path):
    for part in ("images", "labels"):
        image = nib.load(study / "source" / part / "source-00.nii.gz")
        image = nib.Nifti1Image(np.asarray(image.dataobj)[::2, ::2], image.affine @ np.diag([2, 2, 1, 1]))
        turn = nib.orientations.ornt_transform(nib.io_orientation(image.affine), nib.orientations.axcodes2ornt(stored))
        (tmp_path / "scans" / part).mkdir(parents=True)
        nib.save(image.as_reoriented(turn), tmp_path / "scans" / part / "a.nii.gz")
    image = prepared(tmp_path / "scans", "a")["image"]
    inferer = SliceInferer(roi_size=tile or image.shape[1:3], spatial_dim=2, overlap=0.5, mode="gaussian")
    with torch.no_grad():
        theirs = inferer(image[None], network)[0].argmax(0).numpy() > 0
    mask = rsa.segment(rsa.wrap(network, tmp_path / "bundle", **HOW, tile=tile), tmp_path / "scans")["a"]
    ours = nib.as_closest_canonical(nib.Nifti1Image(mask.voxels, mask.affine)).get_fdata() > 0
    assert theirs.sum() > 100 and dice(ours, theirs) >= 98


@pytest.mark.parametrize(("axes", "turned"), [("ij", lambda plane: plane), ("ji", lambda plane: plane.T)])
def test_lower_case_axes_give_the_network_the_array_as_it_is_stored(axes, turned, tmp_path):
    below = nn.Conv2d(1, 1, 3, padding=1, bias=False)
    below.weight.data = torch.tensor([[0.0, 0, 0], [0, -1, 0], [0, 1, 0]]).view(1, 1, 3, 3)
    voxels = np.random.default_rng(0).permutation(16 * 20 * 3).reshape(16, 20, 3)
    bundle = rsa.wrap(below, tmp_path / "b", classes="rise", pixel_mm=2, intensity="min-max", axes=axes)
    mask = rsa.segment(bundle, rsa.Scan("a", voxels, np.diag([-2.0, 2, 5, 1])))["a"].voxels
    steps = np.diff(turned(voxels[..., 1]), axis=0)
    assert np.array_equal(turned(mask[..., 1])[:-1][abs(steps) > 20], steps[abs(steps) > 20] > 0)


@pytest.mark.parametrize("norm", ["batch", "instance", ("group", {"num_groups": 2})], ids=str)
def test_every_method_that_needs_only_a_segmenter_works_with_any_norm(norm, study, network, tmp_path):
    theirs = network if norm == "batch" else trained(unet(norm), study, steps=60)
    source = rsa.wrap(theirs, tmp_path / "wrapped", **HOW)
    source = rsa.train(study / "source", tmp_path / "with-fisher", segmenter=source, method="eata", profile="smoke")
    scan, label = (rsa.open_cohort(study / "source", part)["source-00"] for part in ("images", "labels"))
    at = int(label.voxels.sum((0, 1)).argmax())
    target = rsa.Scan("few", scan.voxels[..., at - 3 : at + 3], scan.affine)
    before = rsa.segment(source, target)["few"].voxels > 0
    for method in [*BASELINES, "self-training"]:
        adapted = rsa.adapt(source, target, tmp_path / method, method=method, student_steps=3)
        state = rsa.unwrap(adapted, network=unet(norm)).state_dict()
        changed = any(not torch.equal(tensor, state[name]) for name, tensor in theirs.state_dict().items())
        expected = adapted.manifest.report.get("kept_student", method != "bn" or norm == "batch")
        assert changed == expected, method
        assert dice(rsa.segment(adapted, target)["few"].voxels > 0, before) > 30, method


def test_the_commands_go_from_a_file_of_weights_to_a_file_of_weights(network, study, tmp_path):
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in network.state_dict().items()}}, tmp_path / "m.pt"
    )
    recipe = {"network_def": {"_target_": "monai.networks.nets.UNet", **UNET, "norm": "batch", "num_res_units": 1}}
    (tmp_path / "net.json").write_text(json.dumps(recipe))
    options = "--classes tumour --pixel-mm 1.4 --intensity z-score --axes RA --profile smoke"
    for command in (
        f"wrap {tmp_path}/m.pt --architecture {tmp_path}/net.json {options} --out {tmp_path}/a",
        f"adapt {tmp_path}/a {study}/target --method bn --out {tmp_path}/b",
        f"adapt {tmp_path}/a {study}/target --method bn --out {tmp_path}/b",
        f"segment {tmp_path}/b {study}/test --out {tmp_path}/masks",
        f"unwrap {tmp_path}/b --out {tmp_path}/back.pt",
        f"unwrap {tmp_path}/b --out {tmp_path}/back.safetensors",
    ):
        assert cli.main(command.split()) == 0
    back, state = unet(), torch.load(tmp_path / "back.pt")
    back.load_state_dict(state)
    assert all(torch.equal(tensor, state[name]) for name, tensor in load_file(tmp_path / "back.safetensors").items())
    assert all(torch.equal(a, b) for a, b in zip(back.parameters(), network.parameters(), strict=True))
    assert not all(torch.equal(a, b) for a, b in zip(back.buffers(), network.buffers(), strict=True))
    assert cli.main(["unwrap", str(tmp_path / "a"), "--out", str(tmp_path / "m.pt"), "--overwrite"]) == 1


def test_rsa_adapts_a_frozen_segmenter_with_a_translator_trained_for_it(wrapped, network, study, tmp_path):
    source = rsa.train(study / "source", tmp_path / "source", segmenter=wrapped, profile="smoke", controlnet_steps=150)
    assert source.manifest.method == "rsa" and set(source.manifest.parts) == {"segmenter", "translator"}
    assert source.manifest.parts["segmenter"] == wrapped.manifest.parts["segmenter"]
    masks = [rsa.segment(bundle, study / "source")["source-00"].voxels for bundle in (wrapped, source)]
    assert masks[0].any() and np.array_equal(*masks)
    adapted = rsa.adapt(source, study / "source", tmp_path / "adapted", finetune_steps=3)
    assert adapted.manifest.report["accepted_slices"]
    assert not torch.equal(next(rsa.unwrap(adapted).parameters()), next(network.parameters()))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 1))

    def forward(self, images):
        return {"out": self.layers(images)}


def test_any_other_network_is_passed_again_by_its_owner_and_is_never_changed(study, tmp_path):
    own = Own()
    before = deepcopy(own.state_dict())
    bundle = rsa.wrap(own, tmp_path / "own", **HOW | {"classes": ["a", "b=7"]})
    adapted = rsa.adapt(bundle, study / "target", tmp_path / "adapted", method="tent")
    assert own.training and all(torch.equal(tensor, before[name]) for name, tensor in own.state_dict().items())
    with pytest.raises(rsa.RSAError, match="network=your_network"):
        rsa.segment(adapted.folder, study / "test")
    again = rsa.segment(rsa.Bundle.open(adapted.folder, network=Own()), study / "test")["test-00"].voxels
    assert np.array_equal(again, rsa.segment(adapted, study / "test")["test-00"].voxels)
    assert set(np.unique(again)) <= {0, 1, 7}


@pytest.mark.parametrize("target", ["os.system", "FlexibleUNet", "monai.bundle.run"])
def test_a_manifest_cannot_name_code_to_import(wrapped, target, study, tmp_path):
    folder = shutil.copytree(wrapped.folder, tmp_path / "bundle")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["networks"]["segmenter"]["architecture"]["wrapping"]["recipe"]["_target_"] = target
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(rsa.RSAError, match="not one that we build"):
        rsa.segment(folder, study / "test")


def test_a_pickle_is_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    torch.save({"state_dict": Touches()}, tmp_path / "m.pt")
    with pytest.raises(rsa.RSAError, match="never run"):
        rsa.wrap(tmp_path / "m.pt", tmp_path / "b", architecture={"_target_": "UNet", **UNET}, **HOW)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("make", "changes", "cause"),
    [
        (lambda: nets.UNet(**UNET | {"spatial_dims": 3}), {}, "3D network"),
        (lambda: nets.UNet(**UNET | {"in_channels": 4}), {}, "of one channel"),
        (lambda: nn.Sequential(nn.Conv2d(1, 1, 1), nn.Sigmoid()), {}, "we need logits"),
        (unet, {"classes": ["a", "b", "c"]}, "2 outputs"),
        (unet, {"classes": ["background", "tumour"]}, "leave out the background"),
        (unet, {"axes": None}, "say how the network was trained"),
        (unet, {"axes": "RL"}, "axes 'RL'"),
        (unet, {"intensity": "window:5,1"}, "LOW below HIGH"),
        (unet, {"pixel_mm": -1}, "pixel_mm"),
        (unet, {"tile": (47, 47)}, "cannot segment"),
        (unet, {"architecture": {"_target_": "UNet", **UNET}}, "is not this network's"),
        (unet, {"architecture": {"_target_": "UNet", **UNET, "channels": [8, 10**5, 10**5]}}, "the limit is"),
    ],
)
def test_what_cannot_be_wrapped_is_refused_and_nothing_is_written(make, changes, cause, tmp_path):
    with pytest.raises(rsa.RSAError, match=cause):
        rsa.wrap(make(), tmp_path / "bundle", **HOW | changes)
    assert not list(tmp_path.iterdir())


def test_methods_that_need_more_say_how_to_get_it(wrapped, study, tmp_path, no_training):
    with pytest.raises(rsa.RSAError, match="--method rsa --segmenter"):
        rsa.adapt(wrapped, study / "target", tmp_path / "out", method="rsa")
    with pytest.raises(rsa.RSAError, match="would not adapt yours"):
        rsa.train(study / "source", tmp_path / "out", segmenter=wrapped, method="rsa-plus", profile="smoke")
    blank = nn.Conv2d(1, 1, 1)
    nn.init.constant_(blank.bias, -99)
    with pytest.raises(rsa.RSAError, match="finds nothing"):
        rsa.adapt(rsa.wrap(blank, tmp_path / "blank", **HOW), patient("a", "hrT2")[0], tmp_path / "out")
