"""The phantom's second class, and the folders that it may be written to."""

import shutil

import numpy as np
import pytest
from scipy import ndimage

import rsa
from rsa.core.files import files_under
from rsa.data.classes import Class
from rsa.data.cohort import labels_within
from rsa.data.phantom import patient
from rsa.verbs import cli

# From release 0.1.0: the labelled voxels, the mean, and four voxels of a row. Processors may round differently.
RELEASED = [
    (("source-00", "ceT1"), 1256, 269.613, [74, 103, 104, 31]),
    (("target-03", "hrT2"), 936, 303.551, [131, 162, 524, 115]),
    (("ana", "hrT2", 5, ["left", "right"]), 2920, 201.586, [47, 609, 653, 34]),
]


@pytest.mark.parametrize(("arguments", "labelled", "mean", "row"), RELEASED)
def test_the_cochlea_is_added_to_the_released_patient_and_changes_nothing_else(arguments, labelled, mean, row):
    scan, label = patient(*arguments)
    assert label.voxels.max() == 1 and label.voxels.sum() == pytest.approx(labelled, abs=1)
    assert scan.voxels.mean() == pytest.approx(mean, abs=0.005)
    assert scan.voxels[10::45, 40, 14].tolist() == pytest.approx(row, abs=1)
    again, both = patient(*arguments, cochlea=True)
    assert np.array_equal(again.voxels, scan.voxels) and np.array_equal(both.voxels == 1, label.voxels)
    assert ndimage.label(both.voxels == 2)[1] == 2
    if arguments[1] == "hrT2":
        assert np.median(scan.voxels[both.voxels == 2]) > 2 * np.median(scan.voxels), "it is full of fluid"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files_under(folder)}


def test_the_two_classes_are_named_and_two_phantoms_never_mix(tmp_path, refusal):
    assert cli.main(["phantom", "--out", str(tmp_path), "--patients", "1", "--cochlea"]) == 0
    assert labels_within(tmp_path / "test", classes="all").classes == (Class("tumour", (1,)), Class("cochlea", (2,)))
    before = contents(tmp_path)
    assert "--overwrite" in refusal("phantom", "--out", tmp_path, "--patients", "1") and contents(tmp_path) == before
    rsa.make_phantom(tmp_path, patients=1, overwrite=True)
    assert len(contents(tmp_path)) == 6 and not (tmp_path / "test/dataset.json").exists()


def test_a_phantom_without_a_record_is_replaced_only_on_request(study, tmp_path):
    old = shutil.copytree(study, tmp_path / "old", ignore=shutil.ignore_patterns(".*", "rsa-work"))
    before = contents(old)
    with pytest.raises(rsa.RSAError):
        rsa.make_phantom(old, patients=1, seed=1)
    assert contents(old) == before
    after = contents(rsa.make_phantom(old, patients=1, seed=1, overwrite=True))
    assert len(after) == 6 and all(after[name] != before[name] for name in after)


@pytest.mark.parametrize(
    ("scan", "out"),
    [
        ("source/images/ana.nii.gz", "."),
        ("images/ana.nii.gz", "."),
        ("imagesTr/ana_0000.nii.gz", "."),
        ("ana.nii.gz", "."),
        ("images/ana.nii.gz", "images/made-up"),
    ],
)
def test_a_phantom_is_never_written_among_other_scans(study, tmp_path, refusal, scan, out):
    (tmp_path / scan).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(study / "source/images/source-00.nii.gz", tmp_path / scan)
    assert "a folder of its own" in refusal("phantom", "--out", tmp_path / out, "--overwrite")
    assert list(contents(tmp_path)) == [scan]
