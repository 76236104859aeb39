"""Labels and masks are found, and matched, by what they are called."""

import json
from dataclasses import replace

import numpy as np
import pytest
from dicom_inputs import converted, small
from test_choices import save_segments
from test_folders import AFFINE, IMAGE, LABEL, assert_reads, build, save

import rsa
from rsa.core.outputs import Output
from rsa.data.classes import Class
from rsa.data.cohort import labels_within, open_cohort
from rsa.data.scanner import write_series, write_structures
from rsa.data.writing import save_scan

TWO = LABEL.copy()
TWO[20:24, 5:9, 3:6] = 2
SWAPPED = np.choose(TWO, [0, 2, 1]).astype(np.uint8)


def cohort(folder, voxels, **names):
    save(folder / "images/a.nii.gz", IMAGE)
    save(folder / "labels/a.nii.gz", voxels)
    if names:
        (folder / "dataset.json").write_text(json.dumps({"labels": names}))
    return folder


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/a", "masks/a"),
        ("scans/a", "Segmentations/a_seg"),
        ("img/a", "gt/a"),
        ("images/a", "ground_truth/a"),
        ("a/imaging", "a/segmentation"),
    ],
)
def test_folders_may_have_other_clear_names(tmp_path, image, label):
    assert_reads(build(tmp_path, [image], [label]), ["a"])


@pytest.mark.parametrize("masks", [["masks/a", "gt/a"], ["masks/a_brain_mask"], ["a_pred"], ["images/a_pred"]])
def test_masks_of_no_clear_meaning_are_named_and_are_no_labels(tmp_path, masks):
    build(tmp_path, ["images/a" if "/" in masks[0] else "a"], masks)
    assert labels_within(tmp_path) is None and f"{masks[0]}.nii.gz" in str(rsa.check(tmp_path))


def test_our_own_masks_are_no_labels_and_labels_come_before_masks(tmp_path):
    build(tmp_path, ["images/a", "masks/a"])
    (tmp_path / "masks/uncertainty").mkdir()
    (tmp_path / "masks/measurements.csv").touch()
    assert labels_within(tmp_path) is None
    assert_reads(build(tmp_path / "other", ["images/a", "masks/a"], ["labels/a"]), ["a"])


def test_a_mask_beside_dicom_does_not_displace_its_outlines(tmp_path):
    scan, label = small()
    write_series(scan, tmp_path / "ana")
    write_structures({"TV": label}, tmp_path / "ana")
    build(tmp_path, [], ["ana/mask", "masks/ana"])
    assert np.array_equal(labels_within(tmp_path)["ana"].voxels, label.voxels)


@pytest.mark.parametrize("content", ['{"modality": "MR"}', '{"labels": ["none", "tumour"]}', "[]"])
def test_another_programs_dataset_json_does_not_hold_up_a_cohort(tmp_path, content):
    (cohort(tmp_path, LABEL) / "dataset.json").write_text(content)
    assert_reads(tmp_path, ["a"])


def test_a_cohort_called_scans_keeps_its_own_dataset_json(tmp_path):
    assert_reads(cohort(tmp_path / "scans", TWO, tumour=1, cochlea=2), ["a"])


@pytest.mark.parametrize("voxels", [TWO, LABEL * 255])
def test_labels_open_as_stored_unless_values_are_chosen(tmp_path, voxels):
    labels = open_cohort(cohort(tmp_path, voxels), "labels")
    assert np.array_equal(labels["a"].voxels, voxels)
    first = int(voxels[LABEL > 0][0])
    assert rsa.evaluate(rsa.Scan("a", LABEL, AFFINE), labels, label=first).patient.dice == 100


def test_show_takes_a_cropped_label():
    scan = rsa.Scan("a", IMAGE, AFFINE)
    shift = np.eye(4)
    shift[:3, 3] = 5, 20, 2
    cropped = rsa.Scan("a", LABEL[5:12, 20:25, 2:5], AFFINE @ shift)
    assert rsa.show(scan, cropped)._repr_html_() == rsa.show(scan, replace(scan, voxels=LABEL))._repr_html_()


CHOICES = [{}, {"classes": "all"}, {"label": "cochlea"}, {"classes": "t=tumour"}, {"classes": ["cochlea", "tumour"]}]


@pytest.mark.parametrize("choice", CHOICES)
def test_masks_that_are_numbered_in_another_way_are_matched_by_name(tmp_path, choice):
    labels = cohort(tmp_path / "one", TWO, tumour=1, cochlea=2)
    masks = cohort(tmp_path / "other", SWAPPED, tumour=2, cochlea=1) / "labels"
    assert rsa.evaluate(masks, labels, **choice).patient.dice == 100
    for name, values, segments in (("x", [1, 2, 0], ["cochlea", "Tumour"]), ("y", [2, 1, 0], ["tumour", "cochlea"])):
        (tmp_path / name).mkdir()
        save_segments(tmp_path / name / "a.seg.nrrd", [values], [(segments[0], 0, 1), (segments[1], 0, 2)])
    assert rsa.evaluate(tmp_path / "x", tmp_path / "y", **choice).patient.dice == 100


def test_a_models_classes_are_found_in_labels_that_are_numbered_in_another_way(tmp_path):
    masks = open_cohort(cohort(tmp_path / "one", TWO, tumour=1, cochlea=2), "labels", classes="all")
    labels = cohort(tmp_path / "other", SWAPPED, tumour=2, cochlea=1)
    assert open_cohort(labels, "labels", classes=masks.classes).classes == (
        Class("tumour", (2,)),
        Class("cochlea", (1,)),
    )
    assert rsa.evaluate(masks, labels).patient.dice == 100


def test_converted_labels_score_100_against_their_outlines(tmp_path, capsys):
    scan, label = small()
    ear = replace(label, voxels=np.roll(label.voxels, 12, 1) * (1 - label.voxels))
    write_series(scan, tmp_path / "in")
    write_structures({"GTV+2mm": label, "Cochlea": ear}, tmp_path / "in")
    converted(tmp_path, capsys, "--classes", "all")
    for choice in ({"classes": "t=GTV+2mm"}, {"label": "gtv+2mm"}, {"classes": ["GTV+2mm", "cochlea"]}):
        assert rsa.evaluate(tmp_path / "out/labels", tmp_path / "in", **choice).patient.dice == 100
    (tmp_path / "out/dataset.json").write_text('{"labels": {"ear": 1, "mass": 2}}')
    with pytest.raises(rsa.RSAError, match="no class called 't', but only ear, mass"):
        rsa.evaluate(tmp_path / "out/labels", tmp_path / "in", classes="t=GTV+2mm")


@pytest.mark.parametrize(
    "fields",
    [
        {"SeriesDescription": "T2 stereotactic localization"},
        {"SeriesDescription": "", "ProtocolName": "t2_ciss"},
        {"RescaleSlope": 0},
    ],
)
def test_a_planning_scan_is_read_as_its_scanner_wrote_it(tmp_path, capsys, fields):
    scan, _ = small()
    write_series(scan, tmp_path / "in", **fields)
    assert np.array_equal(converted(tmp_path, capsys, "--sequence", "t2")[0], scan.voxels)


@pytest.mark.parametrize("name", ["Brain", "Patient Outline", "OpticNerve_L", "CouchSurface", "Brain_Stem"])
def test_a_lone_organ_at_risk_is_no_tumour(tmp_path, capsys, name):
    scan, label = small()
    write_series(scan, tmp_path / "in")
    write_structures({name: label}, tmp_path / "in")
    assert "cannot tell which is the tumour" in converted(tmp_path, capsys, status=1)[2]


def test_our_own_masks_of_several_classes_open_as_they_are(tmp_path):
    voxels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4) % 3
    with Output(tmp_path, "masks").drafting() as scratch:
        save_scan(rsa.Scan("a", voxels, AFFINE), scratch)
        (scratch / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "spleen": 2}}))
    assert np.array_equal(open_cohort(tmp_path, "labels")["a"].voxels, voxels)
