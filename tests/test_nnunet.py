"""An nnU-Net v2 model folder, whose plans, network and masks are nnU-Net's own."""

import json
import os
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import rsa
from rsa.data.phantom import patient
from rsa.metrics import dice

pytestmark = pytest.mark.slow

# nnU-Net reads its folders from the environment as it is imported, so it runs in a process of its own.
STAND_IN = """
import json, shutil, sys
from pathlib import Path
import numpy as np, torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager


def train(home):
    raw, model = home / "raw/Dataset001_A", home / "model"
    DatasetFingerprintExtractor(1, num_processes=1).run()
    planner = ExperimentPlanner(1)
    planner.UNet_base_num_features, planner.UNet_max_features_2d, planner.UNet_featuremap_min_edge_length = 8, 16, 8
    plans, dataset = planner.plan_experiment(), json.loads((raw / "dataset.json").read_text())
    plans["configurations"]["2d"]["patch_size"] = [48, 64]  # so that a slice takes several tiles
    manager = PlansManager(plans)
    plan = manager.get_configuration("2d")
    torch.manual_seed(0)
    names = plan.network_arch_class_name, plan.network_arch_init_kwargs, plan.network_arch_init_kwargs_req_import
    network = get_network_from_plans(*names, 1, 3, deep_supervision=False)
    files = [str(raw / "imagesTr/a_0000.nii.gz")], str(raw / "labelsTr/a.nii.gz")
    images, labels, _ = DefaultPreprocessor(False).run_case(*files, manager, plan, dataset)
    images, labels = torch.from_numpy(images).movedim(1, 0), torch.from_numpy(labels[0]).long().clamp(min=0)
    marked, optimiser = labels.flatten(1).any(1), torch.optim.Adam(network.parameters(), 0.01)
    for step in range(150):
        some, axes = torch.multinomial(marked + 0.05, 4), [[], [-1], [-2], [-1, -2]][step % 4]
        x, y = (maps[some][..., step % 17 :][..., :64].flip(axes) for maps in (images, labels))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(x), y, torch.tensor([1.0, 5, 10])).backward()
        optimiser.step()
    (model / "fold_0").mkdir(parents=True)
    shutil.copy(home / "preprocessed/Dataset001_A/nnUNetPlans.json", model / "plans.json")
    saved = json.loads((model / "plans.json").read_text())
    saved["configurations"]["2d"]["patch_size"] = [48, 64]
    (model / "plans.json").write_text(json.dumps(saved))
    shutil.copy(raw / "dataset.json", model)
    checkpoint = {
        "network_weights": network.state_dict(),
        "logging": {"mean_fg_dice": [np.float32(0.5)], "dice_per_class_or_region": [np.array([0.4, 0.6])]},
        "_best_ema": np.float64(0.5),
        "init_args": {"plans": saved, "configuration": "2d", "fold": 0, "device": torch.device("cpu")},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": (0, 1),
    }
    torch.save(checkpoint, model / "fold_0/checkpoint_final.pth")


if __name__ == "__main__":
    home, checkpoint = Path(sys.argv[1]), sys.argv[2]
    if not (home / "model").exists():
        train(home)
    predictor = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(home / "model"), [0], checkpoint)
    reader = predictor.plans_manager.image_reader_writer_class()
    (home / checkpoint).mkdir()
    for path in (home / "scans").iterdir():
        image, properties = reader.read_images([str(path)])
        mask = predictor.predict_single_npy_array(image, properties)
        reader.write_seg(mask, str(home / checkpoint / path.name), properties)
"""


def run_nnunet(home, checkpoint):
    folders = {f"nnUNet_{name}": str(home / name) for name in ("raw", "preprocessed", "results")}
    command = [sys.executable, home / "stand_in.py", home, checkpoint]
    done = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return home / checkpoint


def save(scan, path, step=2, zoom=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = scan.affine @ np.diag([step * zoom, step * zoom, 2, 1])
    nib.save(nib.Nifti1Image(scan.voxels[::step, ::step, 4:24:2], affine), path)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("nnunet")
    scan, label = patient("a", "ceT1", cochlea=True)
    raw, labels = home / "raw/Dataset001_A", {"background": 0, "tumour": 1, "cochlea": 2}
    save(scan, raw / "imagesTr/a_0000.nii.gz")
    save(label, raw / "labelsTr/a.nii.gz")
    dataset = {"channel_names": {"0": "T1"}, "labels": labels, "numTraining": 1, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(dataset))
    save(scan, home / "scans/same.nii.gz")
    save(scan, home / "scans/finer.nii.gz", step=1)
    save(scan, home / "scans/coarser.nii.gz", zoom=1.1)
    (home / "stand_in.py").write_text(STAND_IN)
    run_nnunet(home, "checkpoint_final.pth")
    return home


def assert_same_masks(ours, folder):
    assert len(ours) == 3
    for case, mask in ours.items():
        theirs = np.asarray(nib.load(folder / f"{case}.nii.gz").dataobj)
        assert (theirs == 1).sum() > 50 and dice(mask.voxels == 1, theirs == 1) >= 98, case
        assert (mask.voxels == theirs).mean() > 0.999, case


def test_the_masks_are_nnunets_before_adapting_and_after_the_weights_go_back(home, tmp_path):
    bundle = rsa.wrap(home / "model", tmp_path / "bundle", profile="smoke")
    assert [structure["name"] for structure in bundle.manifest.classes] == ["tumour", "cochlea"]
    before = rsa.segment(bundle.folder, home / "scans")
    assert_same_masks(before, home / "checkpoint_final.pth")
    adapted = rsa.adapt(bundle, home / "scans", tmp_path / "adapted", method="tent", tent_learning_rate=0.01)
    after = rsa.segment(adapted, home / "scans")
    assert dice(after["same"].voxels > 0, before["same"].voxels > 0) < 97, "or the next check could not fail"
    rsa.unwrap(adapted, home / "model/fold_0/checkpoint_adapted.pth")
    assert_same_masks(after, run_nnunet(home, "checkpoint_adapted.pth"))


def test_a_safetensors_checkpoint_that_has_each_tensor_once_gives_the_same_bundle(home, tmp_path):
    folder = shutil.copytree(home / "model", tmp_path / "model")
    first = rsa.wrap(folder, tmp_path / "first", profile="smoke")
    state = rsa.unwrap(first).state_dict(keep_vars=True)
    once = {name: state[name].detach().contiguous() for name in {id(t): name for name, t in state.items()}.values()}
    assert len(once) < len(state)
    (folder / "fold_all").mkdir()
    about = {"configuration": '"2d"', "inference_allowed_mirroring_axes": "[0, 1]"}
    save_file(
        once | {"__nnunet_checkpoint_state__": torch.zeros(2)}, folder / "fold_all/checkpoint_final.safetensors", about
    )
    with pytest.raises(rsa.RSAError, match="--fold from 0, all"):
        rsa.wrap(folder, tmp_path / "second")
    assert rsa.wrap(folder, tmp_path / "second", fold="all", profile="smoke").manifest == first.manifest


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("plans.json", "[48, 64]", "[8, 48, 64]", "3D networks are not supported"),
        ("plans.json", "torch.nn.LeakyReLU", "subprocess.Popen", "the layer subprocess.Popen"),
        ("plans.json", "PlainConvUNet", "Mine", "not one that we build"),
        ("plans.json", '"spacing"', '"gone"', "not as nnU-Net v2 writes it"),
        ("plans.json", "{", "", "not valid JSON"),
        ("dataset.json", '"T1"', '"T1", "1": "T2"', "2 channels"),
        ("dataset.json", '"tumour": 1', '"tumour": [1, 2]', "overlapping regions"),
    ],
)
def test_a_model_that_we_cannot_run_as_nnunet_does_is_refused(home, file, old, new, cause, tmp_path, refusal):
    folder = shutil.copytree(home / "model", tmp_path / "model")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    assert cause in refusal("wrap", folder, "--out", tmp_path / "bundle")
