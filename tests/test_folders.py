"""Every file of a folder is read rightly, or named."""

import json
import os
import shutil
from itertools import permutations, product
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import rsa
from rsa.data.cohort import labels_within, open_cohort, open_labelled, pair
from rsa.data.labels import on_grid_of
from rsa.data.scanner import write_series
from rsa.data.volumes import from_nifti
from rsa.verbs import cli

IMAGE = np.random.default_rng(0).integers(100, 200, (40, 32, 8)).astype(np.int16)
LABEL = np.zeros(IMAGE.shape, np.uint8)
LABEL[5:12, 20:25, 2:5] = 1
AFFINE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, -0.15, 0.05) * [0.5, 0.8, 2], [10, -20, 30])
BUNDLE = Path(__file__).parent / "format1/bundles/source-only"


def save(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        nib.save(nib.Nifti1Image(voxels, affine), path)
        return
    nib.save(nib.Nifti1Image(voxels, affine), source := path.with_name(".source.nii"))
    sitk.WriteImage(sitk.ReadImage(source), path, useCompression=True)
    source.unlink()


def build(folder, images, labels=(), suffix=".nii.gz"):
    for names, voxels in ((images, IMAGE), (labels, LABEL)):
        for name in names:
            save(folder / (name if name.endswith(("nrrd", "mha", "gz")) else name + suffix), voxels)
    return folder


def assert_reads(folder, cases, **choices):
    images, labels = open_labelled(folder, **choices)
    assert list(images) == list(labels) == cases
    for case in cases:
        scan, label = pair(images, labels, case)
        assert np.array_equal(scan.voxels, IMAGE) and np.array_equal(label.voxels, LABEL)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_other_formats_are_read_in_any_layout(tmp_path, capsys, suffix):
    assert_reads(build(tmp_path / "own", ["images/a", "images/b.nii.gz"], ["labels/a", "labels/b"], suffix), ["a", "b"])
    assert_reads(
        build(tmp_path / "moda", ["crossmoda_1_ceT1"], ["crossmoda_1_Label.seg.nrrd"], suffix), ["crossmoda_1"]
    )
    assert capsys.readouterr().err == "" and str(rsa.check(tmp_path / "own")).endswith("No problems.")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        *(("a", f"a{end}") for end in ("_seg", "_mask", "_manual", "-label", "_GT", "_tumor_mask", "Seg", "_roi")),
        ("a.nrrd", "a.seg.nrrd"),
        ("MRHead.nrrd", "Segmentation.seg.nrrd"),
        ("a", "mask_a"),
        ("image_1", "label_1"),
        ("volume-1", "segmentation-1"),
        ("img0001", "label0001"),
        ("a_image", "a_label"),
        ("a_T2", "a_seg"),
        ("imaging", "segmentation"),
        ("T2", "tumor"),
        ("VS-SEG-001", "VS-SEG-001_seg"),
        ("tumor_1", "tumor_1_mask"),
    ],
)
def test_a_mask_beside_its_scan_is_its_label(tmp_path, capsys, image, mask):
    case = image.removesuffix(".nrrd")
    assert_reads(build(tmp_path / "loose", [image], [mask]), [case])
    assert_reads(build(tmp_path / "apart", [f"images/{image}"], [f"labels/{mask}"]), [case])
    assert capsys.readouterr().err == ""
    assert list(open_cohort(tmp_path / "loose")) == [case] and mask in capsys.readouterr().err
    masks, labels = build(tmp_path / "masks", [], [case]), build(tmp_path / "truth", [], [mask])
    assert rsa.evaluate(masks, labels).patient.dice == rsa.evaluate(masks, tmp_path / "loose").patient.dice == 100


def test_a_scan_is_not_taken_for_a_mask_by_one_word(tmp_path, capsys):
    names = ["GT001", "VS-SEG-001", "VS-SEG-002", "lesion_3", "segura", "tumor_1", "tumour", "x_roi"]
    assert list(open_cohort(build(tmp_path, names))) == names and capsys.readouterr().err == ""


@pytest.mark.parametrize("mask", ["a_brain_mask", "a_brainmask", "a_seg_cochlea", "c_seg", "label_2", "mask"])
@pytest.mark.parametrize("home", ["", "images/"])
def test_a_mask_of_no_clear_meaning_is_neither_scan_nor_label(tmp_path, mask, home):
    build(tmp_path, [f"{home}a", f"{home}b"], [f"{home}{mask}"])
    checked = str(rsa.check(tmp_path))
    assert labels_within(tmp_path) is None and "scans: 2," in checked
    assert f"masks: {home}{mask}.nii.gz" in checked and "No problems" not in checked


def test_two_different_masks_of_one_scan_are_named(tmp_path):
    save(build(tmp_path, ["a"], ["a_seg"]) / "a_manual.nii.gz", LABEL[::-1])
    assert "a_manual.nii.gz and" in rsa.check(tmp_path).problems[0]


@pytest.mark.parametrize("name", ["images/b.mgz", "images/b.hdr", "more.zip", "images/b.nii.bz2", "extra/b.nii.gz"])
def test_every_command_names_what_it_passes_over_once(tmp_path, capsys, name):
    cohort = build(tmp_path / "in", ["images/a"], ["labels/a"])
    (cohort / name).parent.mkdir(exist_ok=True)
    for file in (name, "notes.txt", "images/a.json"):
        (cohort / file).write_text("anything")
    masks = build(tmp_path / "masks", [], ["a"])
    for command in (["check", cohort, "--out", tmp_path / "sheet.png"], ["evaluate", masks, cohort]):
        assert cli.main(list(map(str, command))) == 0
        said = "".join(capsys.readouterr())
        assert said.count(name) == 1 and "No problems" not in said and "notes" not in said
    for opening in (open_cohort, open_labelled):
        opening(cohort)
        assert capsys.readouterr().err.count(name) == 1


def test_dicom_beside_a_volume_is_read_or_named(tmp_path):
    write_series(rsa.Scan("P1", IMAGE, AFFINE), tmp_path, "t2")
    checked = str(rsa.check(build(tmp_path, [], ["mask"])))
    assert "(DICOM)" in checked and "beside the DICOM: mask.nii.gz" in checked
    checked = str(rsa.check(build(tmp_path, ["a"])))
    assert "scans: 1," in checked and "Passed over DICOM" in checked and "No problems" not in checked


def test_a_bad_file_spoils_only_its_own_case(tmp_path):
    build(tmp_path, ["a"])
    (tmp_path / "b.nii.gz").symlink_to("gone.nii.gz")
    (tmp_path / "c.mha").write_text("hello")
    (tmp_path / "d.nrrd").symlink_to("d.nrrd")
    os.mkfifo(tmp_path / "e.nii")
    cohort = open_cohort(tmp_path)
    assert np.array_equal(cohort["a"].voxels, IMAGE) and not cohort.faults
    for case, cause in {"b": "broken link", "c": "not valid", "d": "broken link", "e": "not a file"}.items():
        with pytest.raises(rsa.RSAError, match=f"/{case}.*{cause}"):
            cohort[case]


@pytest.mark.parametrize("fault", ["broken link", "Permission denied"])
def test_a_folder_that_cannot_be_read_is_a_fault(tmp_path, monkeypatch, refusal, no_training, fault):
    def scandir(path, real=os.scandir):
        if str(path).endswith("site2"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    cohort, masks = build(tmp_path / "in", ["images/a"], ["labels/a"]), build(tmp_path / "masks", [], ["a"])
    (cohort / "site2").symlink_to("unplugged") if fault == "broken link" else (cohort / "site2").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    (problem,) = rsa.check(cohort).problems
    assert "site2" in problem and fault in problem
    assert problem in refusal("evaluate", masks, cohort)
    assert problem in refusal("train", cohort, "--out", tmp_path / "out", "--profile", "smoke")
    assert problem in refusal("adapt", BUNDLE.with_name("source"), cohort, "--out", tmp_path / "out", "--method", "bn")
    assert "site2" in refusal("segment", BUNDLE, cohort, "--out", tmp_path / "out")
    assert (tmp_path / "out/a.nii.gz").exists()


def test_a_study_names_what_is_none_of_its_cohorts(tmp_path):
    checked = str(rsa.check(build(tmp_path, ["source/a", "target/a", "tests/b"])))
    assert "/tests" in checked and "No problems" not in checked


def test_the_first_nnunet_is_not_the_decathlon(tmp_path):
    build(tmp_path, ["imagesTr/a_0000", "imagesTs/b_0000"], ["labelsTr/a", "imagesTr/a_0001", "imagesTs/b_0001"])
    declared = {"modality": {"0": "T2", "1": "T1"}, "labels": {"0": "background", "1": "tumour"}}
    (tmp_path / "dataset.json").write_text(json.dumps(declared))
    assert_reads(tmp_path, ["a"], sequence="T2")
    assert_reads(tmp_path, ["a"], sequence=0)
    assert list(open_cohort(tmp_path / "imagesTs", sequence="T2")) == ["b"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{"labels": {"a": 1},\n}', "not valid JSON at line 2, column 1"),
        (b"", "not valid JSON at line 1"),
        (b'{"channel_names": ["T2"]}', "see channel_names"),
        (b"[]", "see its top"),
        (b'{"labels": {"a": "b"}}', "cannot read"),
        (b'{"labels": {"\xe9": 1}}', "cannot read"),
    ],
)
def test_a_faulty_dataset_json_is_named(tmp_path, content, expected):
    (build(tmp_path, ["imagesTr/a_0000"], ["labelsTr/a"]) / "dataset.json").write_bytes(content)
    with pytest.raises(rsa.RSAError, match=expected) as raised:
        open_cohort(tmp_path)
    assert "dataset.json" in str(raised.value)


def test_a_cropped_label_is_put_back_in_any_storage_order():
    scan, whole = (nib.Nifti1Image(voxels, AFFINE) for voxels in (IMAGE, LABEL))
    for box in (np.s_[5:12, 20:25, 2:5], np.s_[3:40, 0:30, 1:6]):
        for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
            label = from_nifti(whole.slicer[box].as_reoriented(np.column_stack([order, signs])), "a")
            assert np.array_equal(on_grid_of(from_nifti(scan, "a"), label).voxels, LABEL)


def moved(*voxels):
    return AFFINE @ nib.affines.from_matvec(np.eye(3), voxels)


@pytest.mark.parametrize(
    ("voxels", "affine"),
    [
        (LABEL, moved(2, 0, 0)),
        (LABEL[5:12, 20:25, 2:5], moved(5.5, 20, 2)),
        (LABEL[5:12, 20:25, 2:5], moved(35, 20, 2)),
        (LABEL[3:], AFFINE),
        (LABEL[..., :6], AFFINE),
        (LABEL[::2], AFFINE @ np.diag([2, 1, 1, 1])),
        (LABEL, AFFINE @ np.diag([1.05, 1, 1, 1])),
        (LABEL, AFFINE @ nib.affines.from_matvec(nib.eulerangles.euler2mat(0.02))),
    ],
)
def test_a_label_that_is_elsewhere_is_refused(voxels, affine):
    with pytest.raises(rsa.RSAError, match="different grids"):
        on_grid_of(rsa.Scan("a", IMAGE, AFFINE), rsa.Scan("a", voxels, affine))


@pytest.mark.parametrize("size", [0.4102, 0.46875, 0.9375])
def test_a_rounded_pixel_size_is_the_same_grid(size):
    voxels = np.eye(512, dtype=np.uint8)[..., None]
    scan, label = (rsa.Scan("a", voxels, np.diag([step, step, 1.5, 1])) for step in (size, round(size, 2)))
    placed = on_grid_of(scan, label)
    assert np.array_equal(placed.voxels, voxels) and np.array_equal(placed.affine, scan.affine)


def test_a_label_may_follow_the_qform_of_its_scan(tmp_path):
    image = nib.Nifti1Image(IMAGE, None)
    image.set_qform(AFFINE, "scanner")
    image.set_sform(moved(9, -4, 1.3), "aligned")
    nib.save(image, build(tmp_path, [], ["a_seg"]) / "a.nii.gz")
    assert_reads(tmp_path, ["a"])
    assert "1 whose qform and sform disagree" in str(rsa.check(tmp_path))
    save(tmp_path / "a_seg.nii.gz", LABEL, moved(1, 1, 1))
    assert "the qform and the sform in the scan's header disagree" in rsa.check(tmp_path).problems[0]


def test_check_shows_the_plane_and_remarks_on_odd_scans():
    sheared = np.array([[0.5, 0, 0, 0], [0, 0.5, 0.6, 0], [0, 0, 2, 0], [0, 0, 0, 1]])
    padded = np.pad(IMAGE, ((8, 8), (8, 8), (0, 0)), constant_values=-1024)
    scans = [rsa.Scan("a", IMAGE, sheared), rsa.Scan("b", padded, AFFINE), rsa.Scan("c", LABEL, AFFINE[[0, 2, 1, 3]])]
    text = str(rsa.check(scans))
    assert "plane: 2 axial, 1 coronal" in text and "long pixels" not in text
    assert all(remark in text for remark in ("1 with sheared", "1 with padding", "look like masks: c"))
    assert "2 with very long pixels" in str(rsa.check(scans, plane="coronal"))


def test_labels_are_never_scored_against_themselves(tmp_path, refusal):
    cohort = build(tmp_path / "c", ["images/a"], ["labels/a", "a", "uncertainty/a"])
    (cohort / "measurements.csv").touch()  # as the release left it after `segment --out c`
    (tmp_path / "link").symlink_to(cohort / "labels")
    for name, link in (("soft", os.symlink), ("hard", os.link)):
        (tmp_path / name).mkdir()
        link(cohort / "labels/a.nii.gz", tmp_path / name / "a.nii.gz")
    for masks in ("c/labels", "c/labels/a.nii.gz", "link", "soft", "hard"):
        assert "against themselves" in refusal("evaluate", tmp_path / masks, cohort)
    for masks in (cohort, shutil.copytree(cohort, tmp_path / "copy"), build(tmp_path / "d", ["a"], ["a_seg"])):
        assert "its labels are no masks" in refusal("evaluate", masks, cohort)
    with pytest.raises(rsa.RSAError, match="against themselves"):
        rsa.evaluate(open_cohort(cohort, "labels"), cohort)


def test_the_contact_sheet_replaces_only_our_own(tmp_path, refusal):
    cohort, sheet = build(tmp_path / "in", ["a"]), tmp_path / "sheet.png"
    sheet.write_text("mine")
    assert "sheet.png" in refusal("check", cohort, "--out", sheet, "--overwrite") and sheet.read_text() == "mine"
    assert "input" in refusal("check", cohort, "--out", cohort / "sheet.png")
    sheet.unlink()
    first, second = rsa.check(cohort, out=sheet), rsa.check(build(cohort, ["b"]), out=sheet)
    assert first.sheet != second.sheet == sheet.read_bytes()
