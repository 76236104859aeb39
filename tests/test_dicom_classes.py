"""Several structures of an RTSTRUCT or a SEG, kept apart."""

from dataclasses import replace

import numpy as np
import pytest
from dicom_inputs import converted, small

import rsa
from rsa.data.classes import Class
from rsa.data.cohort import open_cohort
from rsa.data.dicom.seg import write_seg
from rsa.data.dicom.survey import survey
from rsa.data.scanner import write_series, write_structures

SCAN, LABEL = small()
TUMOUR = LABEL.voxels
COCHLEA, SKULL = np.zeros_like(TUMOUR), np.zeros_like(TUMOUR)
COCHLEA[34:38, 24:28, 2:4], SKULL[1:39, 1:29] = 1, 1


def write_patient(folder, case, **masks):
    scan = replace(SCAN, case=case)
    write_series(scan, folder / "in" / case)
    return write_structures({name: replace(scan, voxels=mask) for name, mask in masks.items()}, folder / "in" / case)


def names_of(labels):
    return {structure.name.lower(): structure.values[0] for structure in labels.classes}


def test_all_gives_each_name_one_value_for_every_patient_and_conversion_keeps_them(tmp_path, capsys):
    write_patient(tmp_path, "ana", TV=TUMOUR, Cochlea=COCHLEA)
    write_patient(tmp_path, "ben", tv=TUMOUR)
    assert "Some classes have no outline: ben" in converted(tmp_path, capsys, "--classes", "all")[2]
    for folder in ("in", "out", "out/labels"):
        labels = open_cohort(tmp_path / folder, "labels", classes="all")
        assert names_of(labels) == {"cochlea": 1, "tv": 2}
        assert np.array_equal(labels["ana"].voxels, COCHLEA + 2 * TUMOUR)
        assert np.array_equal(labels["ben"].voxels, 2 * TUMOUR)


def test_classes_name_and_join_outlines_from_several_files(tmp_path, capsys):
    write_patient(tmp_path, "ana", TV=TUMOUR, Skull=SKULL)
    write_structures({"Cochlea": replace(LABEL, voxels=COCHLEA)}, tmp_path / "in")
    write_patient(tmp_path, "ben", AN=TUMOUR, Cochlea=COCHLEA)
    wanted = ["tumour=TV+AN", "cochlea=Cochlea"]
    log = converted(tmp_path, capsys, "--classes", *wanted)[2]
    for labels in (
        open_cohort(tmp_path / "out", "labels", classes="all"),
        open_cohort(tmp_path / "in", "labels", classes=wanted),
    ):
        assert names_of(labels) == {"tumour": 1, "cochlea": 2}
        assert all(np.array_equal(label.voxels, TUMOUR + 2 * COCHLEA) for label in labels.values())
    assert "not used" not in log + capsys.readouterr().err


@pytest.mark.parametrize("order", [["TV", "Skull"], ["Skull", "TV"]])
def test_the_smaller_of_two_overlapping_classes_keeps_its_voxels(tmp_path, capsys, order):
    write_patient(tmp_path, "ana", TV=TUMOUR, Skull=SKULL)
    _, label, log = converted(tmp_path, capsys, "--classes", *order)
    assert np.array_equal(label == order.index("TV") + 1, TUMOUR) and np.array_equal(label > 0, SKULL)
    assert f"overlap in {TUMOUR.sum()} voxels" in log


def test_our_seg_comes_back_with_its_classes(tmp_path, capsys):
    write_series(SCAN, tmp_path / "in")
    classes, mask = (Class("tumour", (1,)), Class("cochlea", (2,))), replace(LABEL, voxels=TUMOUR + 2 * COCHLEA)
    write_seg(mask, survey(tmp_path).patients["ana"][0], tmp_path / "in" / "ours.dcm", classes)
    assert np.array_equal(converted(tmp_path, capsys, "--classes", "all")[1], mask.voxels)
    assert open_cohort(tmp_path / "out", "labels", classes="all").classes == classes


def test_a_wrong_name_or_two_ways_of_naming_are_refused(tmp_path, refusal):
    write_patient(tmp_path, "ana", TV=TUMOUR, Cochlea=COCHLEA)
    command = ["convert", tmp_path / "in", "--out", tmp_path / "out", "--classes", "tumour=TV"]
    assert "'Cochlea', 'TV'" in refusal(*command, "cochlea=Choclea")
    assert "--roi" in refusal(*command, "--roi", "TV")
    assert not (tmp_path / "out").exists()


def test_a_folder_never_holds_labels_of_two_numberings(tmp_path, refusal):
    for case in ("ana", "ben"):
        write_patient(tmp_path, case, TV=TUMOUR, Cochlea=COCHLEA)
    out = tmp_path / "out"
    for _ in range(2):
        rsa.convert(tmp_path / "in", out, classes="all")
    assert "--overwrite" in refusal("convert", tmp_path / "in", "--out", out, "--classes", "TV", "Cochlea")
    assert "other patients" in refusal("convert", tmp_path / "in" / "ana", "--out", out, "--overwrite")
    assert np.array_equal(open_cohort(out, "labels", classes="all")["ben"].voxels, COCHLEA + 2 * TUMOUR)
    rsa.convert(tmp_path / "in", out, overwrite=True)
    assert np.array_equal(open_cohort(out, "labels")["ben"].voxels, TUMOUR) and not (out / "dataset.json").exists()
