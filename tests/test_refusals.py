"""Bad input gets one line that names it, before any training, and nothing is lost."""

import gzip
import json
import shutil

import nibabel as nib
import numpy as np
import pytest

import rsa
from rsa.data.cohort import open_cohort

IMAGE, LABEL = "images/source-01.nii.gz", "labels/source-01.nii.gz"


def rewrite(path, voxels=lambda voxels: voxels, affine=lambda affine: affine):
    image = nib.load(path)
    nib.save(nib.Nifti1Image(voxels(np.asarray(image.dataobj)), affine(image.affine)), path)


def claim_a_huge_size(path):
    header = nib.load(path).header
    header.set_data_shape((30000, 30000, 30000))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(4)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


FAULTS = {
    "no cohort": (shutil.rmtree, "cohort does not exist"),
    "no labels": (lambda c: shutil.rmtree(c / "labels"), "found no labels"),
    "no images": (lambda c: shutil.rmtree(c / "images"), "no NIfTI files"),
    "missing label": (lambda c: (c / LABEL).unlink(), "no label for source-01"),
    "missing image": (lambda c: (c / IMAGE).unlink(), "no image for source-01"),
    "truncated": (lambda c: (c / IMAGE).write_bytes((c / IMAGE).read_bytes()[:5000]), IMAGE),
    "empty file": (lambda c: (c / LABEL).write_bytes(b""), LABEL),
    "not nifti": (lambda c: (c / IMAGE).write_text("hello"), IMAGE),
    "huge": (lambda c: claim_a_huge_size(c / IMAGE), "the limit is"),
    "4D": (lambda c: rewrite(c / IMAGE, lambda v: np.stack([v, v], -1)), "channel"),
    "other shape": (lambda c: rewrite(c / LABEL, lambda v: v[1:]), "source-01 and its label lie on different grids"),
    "offset": (lambda c: rewrite(c / LABEL, affine=lambda a: a + 3 * np.eye(4, k=3)), "different grids"),
    "two classes": (lambda c: rewrite(c / LABEL, lambda v: v + 2 * np.roll(v, 40, 0)), "source-01 has the values 1, 2"),
    "no tumour": (lambda c: [rewrite(p, np.zeros_like) for p in (c / "labels").iterdir()], "nothing to learn"),
    "twins": (lambda c: nib.save(nib.load(c / LABEL), c / IMAGE[:-3]), "one case id"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_source_is_named(study, tmp_path, refusal, no_training, fault):
    spoil, expected = FAULTS[fault]
    spoil(cohort := shutil.copytree(study / "source", tmp_path / "cohort"))
    assert expected in refusal("train", cohort, "--out", tmp_path / "bundle", "--profile", "smoke")
    assert not (tmp_path / "bundle").exists()


def test_strays_and_unzipped_twins_change_nothing(study, tmp_path):
    images = shutil.copytree(study / "source" / "images", tmp_path / "scans é")
    nib.save(nib.load(images / "source-00.nii.gz"), images / "source-00.nii")
    (images / "source-01.nii.gz").rename(images / "source-01.NII.GZ")
    for stray in ("._source-00.nii.gz", ".DS_Store", "source-00.json"):
        (images / stray).write_text("stray")
    found, clean = open_cohort(images), open_cohort(study / "source")
    assert list(found) == list(clean) and all(np.array_equal(found[case].voxels, clean[case].voxels) for case in clean)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--set segmenter_step=5", "did you mean segmenter_steps?"),
        ("--set seed=5", "unknown setting 'seed'"),
        ("--set segmenter_steps=many", "segmenter_steps=many"),
        ("--set select_t_r=1.5", "select_t_r=1.5"),
        ("--set loss_lambda=nan", "loss_lambda=nan"),
        ("--set ddpm_steps=5 --set ddpm_epochs=5", "ddpm: give either steps or epochs"),
        ("--set denoiser_widths=15,15", "multiples of denoiser_norm_groups"),
        ("--set denoiser_prediction=noise", "denoiser_prediction"),
        ("--profile fast", "unknown profile 'fast'"),
        ("--method rsa magic", "unknown method 'magic'"),
        ("--spacing 0", "--spacing"),
    ],
)
def test_a_bad_request_is_named(study, tmp_path, refusal, no_training, options, expected):
    assert expected in refusal("train", study / "source", "--out", tmp_path / "bundle", *options.split())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--set segmenter_widths=8", "fixed when the bundle was trained"),
        ("--set t_r=1", "unknown"),
        ("--masks m", "--mode batch"),
    ],
)
def test_adapt_ignores_no_option(study, bundle, tmp_path, refusal, no_training, options, expected):
    assert expected in refusal("adapt", bundle.folder, study / "target", "--out", tmp_path / "out", *options.split())


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda b: (b / "manifest.json").unlink(), "is not a bundle"),
        (lambda b: (b / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (lambda b: edit_manifest(b, lambda m: m.update(format=99)), "newer release"),
        (lambda b: edit_manifest(b, lambda m: m["grid"].update(pixel_mm=0)), "manifest.json is damaged"),
        (
            lambda b: edit_manifest(b, lambda m: m["networks"]["segmenter"]["architecture"].update(widths=[4])),
            "segmenter.safetensors",
        ),
        (lambda b: (b / "translator.safetensors").unlink(), "translator.safetensors is missing"),
        (lambda b: shutil.copy(b / "segmenter.safetensors", b / "translator.safetensors"), "from another bundle"),
    ],
)
def test_a_faulty_bundle_is_named(study, bundle, tmp_path, refusal, no_training, spoil, expected):
    spoil(copy := shutil.copytree(bundle.folder, tmp_path / "bundle"))
    assert expected in refusal("adapt", copy, study / "target", "--out", tmp_path / "out")


def test_a_missing_part_names_the_train_command(study, adapted, tmp_path, refusal):
    assert "rsa train SOURCE" in refusal("adapt", adapted.folder, study / "target", "--out", tmp_path / "out")


def test_when_nothing_is_accepted_no_model_is_written(study, bundle, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(
        "rsa.approximation.inconsistency", lambda masks: masks.new_full((len(masks),), 0.62, dtype=float)
    )
    line = refusal("adapt", bundle.folder, study / "target", "--out", tmp_path / "out", "--set", "select_t_r=0.3")
    assert "none of the 56 target slices" in line and "select_t_r=0.63" in line and not (tmp_path / "out").exists()


def test_a_bundle_is_replaced_only_on_request(study, bundle, adapted, tmp_path, refusal):
    before = contents(out := shutil.copytree(adapted.folder, tmp_path / "out"))
    assert "--overwrite" in refusal("adapt", bundle.folder, study / "target", "--out", out, "--seed", 1)
    assert "--overwrite" in refusal("train", study / "source", "--out", out, "--profile", "smoke")
    assert contents(out) == before
    assert rsa.adapt(bundle, study / "target", out, seed=1, overwrite=True).manifest.seed == 1


def test_not_even_overwrite_destroys_what_is_not_a_result(study, bundle, adapted, tmp_path, refusal, no_training):
    (shutil.copytree(adapted.folder, tmp_path / "annotated") / "notes.txt").write_text("mine")
    adapt = ("adapt", bundle.folder, study / "target", "--overwrite", "--out")
    assert "notes.txt" in refusal(*adapt, tmp_path / "annotated")
    assert "is a file" in refusal(*adapt, shutil.copy(tmp_path / "annotated" / "notes.txt", tmp_path))
    assert "is not a bundle" in refusal(*adapt, study / "test")
    assert "is the source bundle" in refusal(*adapt, bundle.folder)
    for part in ("images", "labels"):
        line = refusal("segment", bundle.folder, study / "target", "--overwrite", "--out", study / "target" / part)
        assert "part of the input" in line


def test_a_failed_write_keeps_the_old_bundle(study, bundle, adapted, tmp_path, refusal, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    before = contents(out := shutil.copytree(adapted.folder, tmp_path / "out"))
    monkeypatch.setattr("rsa.core.bundle.publish", full_disk)
    assert "No space left" in refusal(
        "adapt", bundle.folder, study / "target", "--out", out, "--seed", 1, "--overwrite"
    )
    assert contents(out) == before and sorted(path.name for path in tmp_path.iterdir()) == ["out", "rsa-work"]


def test_masks_are_not_written_among_labels(study, bundle, tmp_path, refusal, no_training):
    (masks := tmp_path / "masks").mkdir()
    shutil.copy(study / "test" / "labels" / "test-01.nii.gz", masks)
    before = contents(masks)
    assert "test-01.nii.gz exists" in refusal("segment", bundle.folder, study / "test", "--out", masks)
    online = ("--out", tmp_path / "out", "--mode", "batch", "--masks", masks)
    assert "test-01.nii.gz exists" in refusal("adapt", bundle.folder, study / "test", *online)
    assert "no mask for test-00" in refusal("evaluate", masks, study / "test")
    assert contents(masks) == before


@pytest.mark.parametrize("case", ["../escape", "a/b", "", ".hidden"])
def test_a_case_id_cannot_leave_the_folder(case):
    with pytest.raises(rsa.RSAError, match="case id"):
        rsa.Scan(case, np.ones((4, 4)), np.eye(4))
