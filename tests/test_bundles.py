"""A bundle outlives the release that wrote it, and says what is wrong when it is edited."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import create_model
from safetensors.torch import load_file
from torch import nn

import rsa
from rsa import profiles
from rsa.contract import Adapted, Method
from rsa.core.settings import Share, setting
from rsa.data.slices import to_slices
from rsa.methods import METHODS, PARTS, Part, load_grid, load_models
from rsa.plus.student import StudentSettings
from rsa.profiles import load_settings, settings_of

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).with_name("format1")
OLD = sorted((FORMAT_1 / "bundles").iterdir())
SCANS = FORMAT_1 / "scans"
BRIEF = {"stream_steps": 1, "inversion_steps": 1, "fsm_steps": 1, "finetune_steps": 1, "student_steps": 1}


def edited(bundle, folder, change):
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_the_fixtures_cover_every_released_method_and_profile():
    manifests = [json.loads((folder / "manifest.json").read_text()) for folder in OLD]
    assert {manifest["format"] for manifest in manifests} == {1}
    assert len({manifest["method"] for manifest in manifests if manifest["mode"]}) == 13
    assert {manifest["profile"] for manifest in manifests} == {"smoke", "cpu", "gpu", "paper"}


@pytest.mark.parametrize("folder", OLD, ids=lambda folder: folder.name)
def test_an_old_bundle_loads_every_weight_and_gives_its_probabilities(folder, monkeypatch):
    monkeypatch.setenv("RSA_PRECISION", "fp32")
    bundle = rsa.Bundle.open(folder)
    settings, grid, manifest = settings_of(bundle), load_grid(bundle), bundle.manifest
    models = load_models(bundle, manifest.parts, settings)
    assert set(models) == {path.stem for path in folder.glob("*.safetensors")}
    for part, model in models.items():
        stored, state = load_file(folder / f"{part}.safetensors"), model.state_dict()
        assert set(stored) == set(state) and all(torch.equal(state[name].cpu(), stored[name]) for name in stored)
    expected = np.load(FORMAT_1 / "expected" / f"{folder.name}.npz")
    for case, scan in rsa.open_cohort(SCANS).sliced(grid.slicing).items():
        gamma = METHODS[manifest.method].predict(models, to_slices(scan, grid), settings).gamma
        assert np.abs(255 * gamma.numpy() - expected[f"{case}_gamma"]).max() < 1


@pytest.mark.parametrize("name", ["source-only", "bn", "tent", "eata", "cotta", "fsm", "rsa", "rsa-batch"])
def test_an_old_bundle_that_needs_no_outline_gives_its_masks(name, monkeypatch):
    monkeypatch.setenv("RSA_PRECISION", "fp32")
    expected = np.load(FORMAT_1 / "expected" / f"{name}.npz")
    masks = rsa.segment(FORMAT_1 / "bundles" / name, SCANS)
    assert any(mask.voxels.any() for mask in masks.values())
    for case, mask in masks.items():
        assert np.count_nonzero(mask.voxels != expected[f"{case}_mask"]) <= 3


@pytest.mark.parametrize("method", ["rsa-plus", "rsa", "eata", "sar", "cotta", "fsm"])
def test_an_old_source_bundle_adapts_into_the_new_format_and_is_left_as_it_was(method, tmp_path):
    source = FORMAT_1 / "bundles" / "source"
    before = {path: path.read_bytes() for path in source.iterdir()}
    adapted = rsa.adapt(source, SCANS, tmp_path / "adapted", method=method, outline_floor=0, **BRIEF)
    assert json.loads((adapted.folder / "manifest.json").read_text())["format"] == 2
    old = rsa.Bundle.open(source).manifest
    for part, checksum in adapted.manifest.parts.items():
        was_changed = adapted.manifest.report.get("kept_student", True)
        assert (checksum != old.parts[part]) == was_changed
        new, was = adapted.manifest.networks[part], old.networks[part]
        assert new.kind == was.kind and new.architecture.items() >= was.architecture.items()
    assert list(rsa.segment(adapted, SCANS)) == ["t1", "t2"]
    assert before == {path: path.read_bytes() for path in source.iterdir()}


def test_an_old_bundle_keeps_its_own_values_and_slices_axially():
    bundle = rsa.Bundle.open(FORMAT_1 / "bundles" / "paper-source")
    assert settings_of(bundle).segmenter.widths == (4, 8) and bundle.manifest.settings.select.t_r == 1
    assert (load_grid(bundle).plane, load_grid(bundle).resize) == ("nearest-axial", 32)


def test_a_bundle_opens_after_one_setting_is_added_and_another_removed(plus_adapted, study, monkeypatch):
    masks = rsa.segment(plus_adapted, study / "test")
    assert plus_adapted.manifest.settings.student.scan_steps
    kept = {name: (field.annotation, field) for name, field in StudentSettings.model_fields.items()}
    del kept["scan_steps"]
    student = create_model("Student", __base__=profiles.Group, patience=(Share, setting("New", 0.25)), **kept)
    later = create_model("Later", __base__=profiles.Profile, student=(student, ...))
    lines = {name: dict(section) for name, section in profiles.profiles().items()}
    lines["smoke"].pop("student_scan_steps")
    monkeypatch.setattr("rsa.core.settings.profiles", lambda: {name: dict(part) for name, part in lines.items()})
    monkeypatch.setattr(profiles, "Profile", later)
    settings = settings_of(plus_adapted)
    assert settings.student.patience == 0.25 and not hasattr(settings.student, "scan_steps")
    again = rsa.segment(plus_adapted, study / "test")
    assert all(np.array_equal(again[case].voxels, masks[case].voxels) for case in masks)


def test_a_part_is_built_from_its_own_description_and_not_from_the_settings(bundle, study, tmp_path):
    bare = edited(bundle, tmp_path / "bare", lambda manifest: manifest.update(settings={}, profile="elsewhere"))
    ours, theirs = (rsa.segment(folder, study / "source")["source-00"].voxels for folder in (bundle, bare))
    assert ours.any() and np.array_equal(ours, theirs)


def test_a_manifest_holds_only_the_settings_that_bear_on_it(bundle, plus_adapted):
    source, adapted = (set(made.manifest.settings.model_dump()) for made in (bundle, plus_adapted))
    assert {"denoiser", "select", "tent"} <= source and not source & {"painter", "eata", "protocol", "ablation"}
    assert {"outline", "student"} <= adapted and not adapted & {"denoiser", "select", "segmenter", "painter"}


def test_a_users_own_part_travels_and_needs_its_owners_code(study, tmp_path, monkeypatch):
    state = nn.Linear(2, 1).state_dict()
    monkeypatch.setitem(PARTS, "extra", Part(lambda settings: nn.Linear(2, 1), lambda source, run: state))
    monkeypatch.setitem(METHODS, "mine", Method(lambda models, target, run: Adapted(models), ("segmenter", "extra")))
    source = rsa.train(study / "source", tmp_path / "source", method="mine", profile="smoke", segmenter_steps=1)
    adapted = rsa.adapt(source, study / "target", tmp_path / "adapted")
    loaded = load_models(adapted, ["extra"], load_settings("smoke"))
    assert torch.equal(loaded["extra"].weight.cpu(), state["weight"])
    monkeypatch.delitem(PARTS, "extra")
    with pytest.raises(rsa.RSAError, match="its owner's code"):
        rsa.segment(adapted, SCANS)


def places(value, path=()):
    """The path to every value in a manifest but the settings, of which one group will do."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, inner in items:
        if path != ("settings",) or key in ("outline", "slab"):
            yield (*path, key)
            yield from places(inner, (*path, key))


@pytest.mark.parametrize("old", [True, False], ids=["format 1", "format 2"])
def test_no_edit_of_a_manifest_gives_a_traceback(old, plus_adapted, tmp_path):
    bundle = FORMAT_1 / "bundles" / "rsa-plus" if old else plus_adapted.folder
    scan = rsa.open_cohort(SCANS)["t1"]
    scan = rsa.Scan("small", scan.voxels[:48, :48, :2], scan.affine)
    paths = list(places(json.loads((bundle / "manifest.json").read_text())))
    random, refused = np.random.default_rng(0), 0
    for number, (*parents, key) in enumerate(paths):

        def change(manifest, parents=parents, key=key):
            for parent in parents:
                manifest = manifest[parent]
            values = [None, -1, 1e30, 10**12, "text", [], {}, [0], "deleted"]
            manifest[key] = values[random.integers(len(values))]
            if manifest[key] == "deleted":
                del manifest[key]

        try:
            rsa.segment(edited(bundle, tmp_path / str(number), change), scan)
        except rsa.RSAError:
            refused += 1
    assert refused > len(paths) / 3


def test_a_newer_format_is_told_from_damage(bundle, tmp_path):
    with pytest.raises(rsa.RSAError, match="format 3, from a newer release"):
        rsa.Bundle.open(edited(bundle, tmp_path / "newer", lambda manifest: manifest.update(format=3)))
