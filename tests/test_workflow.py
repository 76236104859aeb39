import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch

import rsa
from rsa.contract import Adapted, Method
from rsa.data.cohort import open_cohort
from rsa.data.scans import reoriented
from rsa.methods import METHODS
from rsa.verbs import cli

pytestmark = pytest.mark.slow

BRIEF = {"method": "rsa", "profile": "smoke", "segmenter_steps": 2, "ddpm_steps": 2, "controlnet_steps": 2}


def labels_trained(monkeypatch):
    """The labels of the trainings that run from now on."""
    labels = []
    monkeypatch.setattr("rsa.core.loop.progress", lambda steps, label: labels.append(label) or steps)
    return labels


def test_the_commands_give_what_the_functions_give(study, bundle, adapted, tmp_path, capsys):
    source, result, masks = (
        bundle.folder.with_name("by-command"),
        bundle.folder.with_name("by-command-2"),
        tmp_path / "masks",
    )
    for command in (
        ["train", study / "source", "--out", source, "--profile", "smoke", "--method", "rsa", "--seed", 0],
        ["adapt", source, study / "target", "--out", result, "--mode", "centralized"],
        ["segment", result, study / "test", "--out", masks],
        ["evaluate", masks, study / "test" / "labels", "--json"],
    ):
        capsys.readouterr()
        assert cli.main(list(map(str, command))) == 0
    assert (
        json.loads(capsys.readouterr().out)
        == rsa.evaluate(rsa.segment(adapted, study / "test"), study / "test").as_dict()
    )
    mask, scan = nib.load(masks / "test-00.nii.gz"), nib.load(study / "test" / "images" / "test-00.nii.gz")
    assert mask.shape == scan.shape and np.array_equal(mask.affine, scan.affine) and mask.get_data_dtype() == np.uint8


def test_even_the_smoke_segmenter_learns_the_source_and_fails_on_the_target(study, bundle):
    source, target = (rsa.evaluate(rsa.segment(bundle, study / name), study / name) for name in ("source", "target"))
    assert source.slice.dice > target.slice.dice + 20


@pytest.mark.parametrize(("prefix", "part"), [("", "segmenter"), ("plus_", "generalist")])
def test_adaptation_needs_no_source_and_ignores_labels(study, prefix, part, tmp_path, request):
    """A new process, a copied bundle, an empty store, and no labels or poisoned ones: the same weights."""
    bundle, adapted = (request.getfixturevalue(prefix + name) for name in ("bundle", "adapted"))
    shutil.copytree(bundle, tmp_path / "received")
    shutil.copytree(study / "target" / "images", tmp_path / "scans" / "images")
    hidden = study.rename(study.with_name("deleted"))
    try:
        command = [sys.executable, "-m", "rsa", "adapt", "received", "scans/images", "--out", "one/adapted"]
        subprocess.run(command, cwd=tmp_path, check=True)
    finally:
        hidden.rename(study)
    (tmp_path / "scans" / "labels").mkdir()
    (tmp_path / "scans" / "labels" / "target-00.nii.gz").write_text("not to be read")
    poisoned = rsa.adapt(tmp_path / "received", tmp_path / "scans", tmp_path / "two" / "adapted")
    assert rsa.Bundle.open(tmp_path / "one" / "adapted").manifest == poisoned.manifest == adapted.manifest
    assert adapted.manifest.parts[part] != bundle.manifest.parts[part]


def test_bundles_hold_only_weights_and_a_manifest_with_no_case_or_path(bundle, adapted, plus_bundle, plus_adapted):
    for each, parts in (
        (bundle, ["segmenter", "translator"]),
        (adapted, ["segmenter"]),
        (plus_bundle, ["segmenter", "generalist", "painter"]),
        (plus_adapted, ["generalist"]),
    ):
        assert {path.name for path in each.folder.iterdir()} == {"manifest.json", *(f"{p}.safetensors" for p in parts)}
        assert len({path.stat().st_mode for path in each.folder.iterdir()}) == 1
        text = (each.folder / "manifest.json").read_text()
        assert "source-00" not in text and "target-00" not in text and "/" not in text


def test_scans_in_memory_train_the_same_model_and_the_seed_changes_it(study, tmp_path):
    state = torch.get_rng_state()
    images, labels = (
        {p.name[:-7]: nib.load(p) for p in (study / "source" / part).iterdir()} for part in ("images", "labels")
    )
    on_disk = rsa.train(study / "source", tmp_path / "a" / "bundle", **BRIEF).manifest
    assert rsa.train(images, tmp_path / "b" / "bundle", labels=labels, **BRIEF).manifest == on_disk
    reseeded = rsa.train(study / "source", tmp_path / "c", seed=1, **BRIEF).manifest
    assert not set(reseeded.parts.values()) & set(on_disk.parts.values())
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture
def eager_plus_bundle(study, plus_bundle):
    """The smoke generalist is sure of nothing, so it marks something only if any probability will do."""
    return rsa.train(
        study / "source",
        plus_bundle.folder.with_name("eager"),
        profile="smoke",
        outline_floor=0.001,
        outline_strength=0,
    )


@pytest.mark.parametrize("made", ["bundle", "eager_plus_bundle"])
def test_a_mask_is_the_same_in_patient_space_however_the_scan_is_stored(study, made, request):
    bundle = request.getfixturevalue(made)
    image = nib.load(study / "source" / "images" / "source-00.nii.gz")
    turned = image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    framed = nib.Nifti1Image(np.asarray(image.dataobj)[..., None], image.affine)
    masks = rsa.segment(bundle, {"plain": image, "turned": turned, "framed": framed})
    assert masks["plain"].voxels.any() and masks["turned"].voxels.shape == turned.shape
    assert all(np.array_equal(reoriented(mask), reoriented(masks["plain"])) for mask in masks.values())


@pytest.mark.parametrize("mode", ["centralized", "batch"])
@pytest.mark.parametrize("made", ["bundle", "plus_bundle"])
def test_a_cohort_may_mix_fields_of_view_and_single_slices(study, made, tmp_path, mode, request):
    bundle = request.getfixturevalue(made)
    first, second = open_cohort(study / "target").values()
    padded = rsa.Scan("wide", np.pad(second.voxels, ((9, 30), (0, 41), (0, 0))), second.affine)
    scans = [first, padded, rsa.Scan("flat", second.voxels[..., 14], second.affine)]
    result = rsa.adapt(bundle, scans, tmp_path / "adapted", mode=mode)
    masks = rsa.segment(result, scans)
    assert result.manifest.report["slices"] == 57 and all(masks[s.case].voxels.shape == s.voxels.shape for s in scans)


@pytest.mark.parametrize("made", ["bundle", "plus_bundle"])
def test_batch_mode_saves_its_predictions_and_can_be_repeated(study, made, tmp_path, request):
    bundle = request.getfixturevalue(made)
    for _ in range(2):
        result = rsa.adapt(bundle, study / "target", tmp_path / "adapted", mode="batch", masks=tmp_path / "masks")
    assert result.manifest.mode == "batch" and rsa.evaluate(tmp_path / "masks", study / "target").patient.count == 2


def test_a_changed_setting_redoes_only_what_depends_on_it(study, tmp_path, monkeypatch):
    rsa.train(study / "source", tmp_path / "first", **BRIEF)
    labels = labels_trained(monkeypatch)
    rsa.train(study / "source", tmp_path / "first", **BRIEF)
    rsa.train(study / "source", tmp_path / "second", select_t_r=0.5, **BRIEF)
    rsa.train(study / "source", tmp_path / "third", source_edges_blur=1, **BRIEF)
    assert labels == ["controlnet"]


def test_an_interrupted_run_leaves_no_bundle_and_resumes(study, tmp_path, monkeypatch):
    def interrupt(steps, label):
        if label == "controlnet":
            raise KeyboardInterrupt
        return steps

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rsa.core.loop.progress", interrupt)
        rsa.train(study / "source", tmp_path / "bundle", **BRIEF)
    assert [path.name for path in tmp_path.iterdir()] == ["rsa-work"]
    labels = labels_trained(monkeypatch)
    rsa.train(study / "source", tmp_path / "bundle", **BRIEF)
    assert labels == ["controlnet"]


def test_another_threshold_reuses_the_generations(study, bundle, adapted, monkeypatch):
    monkeypatch.setattr("diffusers.DDIMScheduler.step", lambda *_, **__: pytest.fail("generated again"))
    other = rsa.adapt(bundle, study / "target", bundle.folder.with_name("other"), select_t_un=0.01)
    assert other.manifest.parts != adapted.manifest.parts


def test_a_method_is_one_function(study, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "idle", Method(lambda models, target, run: Adapted(models)))
    source = rsa.train(study / "source", tmp_path / "source", **BRIEF | {"method": "idle"})
    result = rsa.adapt(source, study / "target", tmp_path / "adapted")
    assert result.manifest.method == "idle" and result.manifest.parts == source.manifest.parts
    assert list(source.manifest.parts) == ["segmenter"] and len(rsa.segment(result, study / "test")) == 2
    with pytest.raises(rsa.RSAError, match="different run"):  # its code may have been edited since
        rsa.adapt(source, study / "target", tmp_path / "adapted")


@pytest.mark.parametrize("method", ["rsa", "rsa-plus"])
def test_real_scans_go_through_all_four_verbs(real_data, tmp_path, method):
    study = real_data / "vs-mini"
    enough = {"generalist_widths": (32, 48, 64, 96), "generalist_steps": 600, "generalist_learning_rate": 4e-3}
    source = rsa.train(study / "source", tmp_path / "source", method=method, profile="smoke", **enough)
    assert rsa.evaluate(rsa.segment(source, study / "source"), study / "source").slice.dice > 30
    result = rsa.adapt(source, study / "target", tmp_path / "adapted")
    scores = rsa.evaluate(rsa.segment(result, study / "target", tmp_path / "masks"), study / "target")
    assert (scores.slice.count, scores.slice.tumour_free, scores.patient.count) == (34, 76, 3)
