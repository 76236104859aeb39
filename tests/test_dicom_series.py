"""Which files make a series, and which series is the scan."""

import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_inputs import OBLIQUE, SAGITTAL, converted, edit, small
from pydicom.uid import DeflatedExplicitVRLittleEndian, RTDoseStorage, SecondaryCaptureImageStorage, generate_uid

import rsa
from rsa.data.cohort import open_cohort
from rsa.data.scanner import write_series, write_structures
from rsa.data.volumes import same

SCAN, LABEL = small()
OTHER, _ = small(seed=1)
ONE_SLICE = replace(OTHER, voxels=OTHER.voxels[..., :1])
COLOUR = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 0}
UNPLACED = {"ImagePositionPatient": None, "ImageOrientationPatient": None}


@pytest.mark.parametrize("name", ["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"])
@pytest.mark.parametrize("uid", [lambda: "1.2.3", generate_uid, lambda: ...], ids=["one", "new in each file", "none"])
def test_no_uid_of_a_series_matters(tmp_path, capsys, name, uid):
    for path in write_series(SCAN, tmp_path / "in"):
        edit(path, **{name: uid()})
    assert np.array_equal(converted(tmp_path, capsys)[0], SCAN.voxels)


def test_series_and_patients_that_share_every_uid_stay_apart(tmp_path, capsys):
    uids = dict.fromkeys(["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"], "1.2.3")
    bens = replace(LABEL, voxels=np.roll(LABEL.voxels, 4, 0))
    for case, scan, label in (("ana", SCAN, LABEL), ("ben", OTHER, bens)):
        write_series(scan, tmp_path / "in" / case, PatientID=case, **uids)
        write_series(small(seed=2)[0], tmp_path / "in" / case, "t1", PatientID=case, **uids)
        write_structures({"GTV": label}, tmp_path / "in" / case, PatientID=case, **uids)
    for case, scan, label in (("ana", SCAN, LABEL), ("ben", OTHER, bens)):
        image, mask, _ = converted(tmp_path, capsys, "--sequence", "t2", case=case)
        assert np.array_equal(image, scan.voxels) and np.array_equal(mask, label.voxels)


@pytest.mark.parametrize("renewed", [[], ["SeriesInstanceUID"], ["SeriesInstanceUID", "StudyInstanceUID"]])
@pytest.mark.parametrize("count", [1, 4, 6])
def test_slices_that_were_exported_twice_count_once(tmp_path, capsys, renewed, count):
    write_series(SCAN, tmp_path / "in" / "second")
    write_structures({"GTV": LABEL}, tmp_path / "in")
    for path in write_series(replace(SCAN, voxels=SCAN.voxels[..., :count]), tmp_path / "in" / "first"):
        edit(path, SOPInstanceUID=generate_uid(), **dict.fromkeys(renewed, "1.2.3"))
    image, mask, log = converted(tmp_path, capsys)
    assert np.array_equal(image, SCAN.voxels) and np.array_equal(mask, LABEL.voxels) and "converted: 1," in log


def three_planes(folder, **fields):
    for index, affine in enumerate([OBLIQUE, SAGITTAL, OBLIQUE[[0, 2, 1, 3]]]):
        write_series(small(affine=affine)[0], folder / str(index), "plan", **fields)


EXTRAS = {
    "named localiser": lambda folder, **fields: write_series(OTHER, folder, "localizer_tra", **fields),
    "scout": lambda folder, **fields: write_series(OTHER, folder, "AAHead_Scout_MPR_sag", **fields),
    "survey": lambda folder, **fields: write_series(OTHER, folder, "SURVEY", **fields),
    "3-plane": lambda folder, **fields: write_series(OTHER, folder, "3-pl T2* FGRE", **fields),
    "nameless localiser": three_planes,
    "one slice": lambda folder, **fields: write_series(ONE_SLICE, folder, "x", **fields),
    "colour": lambda folder, **fields: write_series(OTHER, folder, "x", **COLOUR, **fields),
    "mosaic": lambda folder, **fields: write_series(OTHER, folder, "x", ImageType=["ORIGINAL", "MOSAIC"], **fields),
    "grey screen": lambda folder, **fields: write_series(OTHER, folder, "x", ImageType="DERIVED", **UNPLACED, **fields),
    "capture": lambda folder, **fields: write_series(
        OTHER, folder, "x", SOPClassUID=SecondaryCaptureImageStorage, **fields
    ),
    "CT": lambda folder, **fields: write_series(OTHER, folder, "x", Modality="CT", **fields),
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_what_is_not_the_scan_is_passed_over_and_said(tmp_path, capsys, extra):
    write_series(SCAN, tmp_path / "in", "t2 bloc", SeriesNumber=2)
    EXTRAS[extra](tmp_path / "in" / "extra", SeriesNumber=99)
    image, _, log = converted(tmp_path, capsys)
    assert np.array_equal(image, SCAN.voxels) and "Passed over" in log and "ana series 99" in log
    assert same(open_cohort(tmp_path / "in")["ana"], SCAN) and "ana series 99" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("picture", "fields"),
    [
        (ONE_SLICE, COLOUR),
        (ONE_SLICE, {"SOPClassUID": SecondaryCaptureImageStorage}),
        (replace(ONE_SLICE, affine=SAGITTAL), {}),
        (replace(ONE_SLICE, voxels=ONE_SLICE.voxels[:20, :20]), {}),
    ],
)
def test_a_picture_within_the_series_is_passed_over_and_said(tmp_path, capsys, picture, fields):
    write_series(SCAN, tmp_path / "in")
    write_series(picture, tmp_path / "in" / "a", **fields)
    image, _, log = converted(tmp_path, capsys)
    assert np.array_equal(image, SCAN.voxels) and "other picture" in log


def test_a_localiser_alone_is_no_scan_but_a_captured_volume_is(tmp_path, capsys):
    write_series(SCAN, tmp_path / "in", "localizer", SeriesNumber=1)
    assert "a localiser" in converted(tmp_path, capsys, status=1)[2]
    assert np.array_equal(converted(tmp_path, capsys, "--sequence", "1")[0], SCAN.voxels)
    write_series(OTHER, tmp_path / "in", SOPClassUID=SecondaryCaptureImageStorage, Modality="OT")
    assert np.array_equal(converted(tmp_path, capsys)[0], OTHER.voxels)


def test_other_kinds_of_file_are_said_and_no_description_is(tmp_path, capsys):
    write_series(SCAN, tmp_path / "in")
    write_series(OTHER, tmp_path / "in", "scout Quixote", Modality="QUIXOTE")
    write_series(ONE_SLICE, tmp_path / "in", "dose", SOPClassUID=RTDoseStorage, Modality="RTDOSE")
    log = converted(tmp_path, capsys)[2]
    assert "RT Dose" in log and "dose-000.dcm" in log and "quixote" not in log.lower()


def test_deflated_files_and_padded_ones_are_read(tmp_path, capsys):
    paths = write_series(SCAN, tmp_path / "in")
    image = pydicom.dcmread(paths[0])
    image.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian
    image.save_as(paths[0])
    paths[1].write_bytes(paths[1].read_bytes() + bytes(500))
    assert np.array_equal(converted(tmp_path, capsys)[0], SCAN.voxels)


def test_one_patients_fault_is_raised_when_that_case_is_read(tmp_path):
    for case in ("ambiguous", "cut", "fine"):
        paths = write_series(small(case)[0], tmp_path / case)
        if case == "cut":
            paths[-1].write_bytes(paths[-1].read_bytes()[:300])
    write_series(small("ambiguous", seed=1)[0], tmp_path / "ambiguous", "t1")
    cohort = open_cohort(tmp_path)
    assert np.array_equal(cohort["fine"].voxels, SCAN.voxels)
    for case, cause in (("ambiguous", "--sequence"), ("cut", "t2-005.dcm")):
        with pytest.raises(rsa.RSAError, match=cause):
            cohort[case]


def test_convert_never_writes_into_its_input_nor_over_a_users_file(tmp_path, refusal):
    write_series(SCAN, tmp_path / "in")
    assert "input" in refusal("convert", tmp_path / "in", "--out", tmp_path / "in" / "nifti")
    own = tmp_path / "out" / "images" / "ana.nii.gz"
    own.parent.mkdir(parents=True)
    nib.save(nib.Nifti1Image(OTHER.voxels, OTHER.affine), own)
    before = own.read_bytes()
    assert str(own) in refusal("convert", tmp_path / "in", "--out", tmp_path / "out", "--overwrite")
    assert own.read_bytes() == before


def test_a_replaced_image_does_not_keep_the_old_ones_label(tmp_path):
    write_series(SCAN, tmp_path / "in")
    write_structures({"GTV": LABEL}, tmp_path / "in")
    cohort = rsa.convert(tmp_path / "in", tmp_path / "out")
    shutil.rmtree(tmp_path / "in")
    write_series(OTHER, tmp_path / "in")
    rsa.convert(tmp_path / "in", cohort, overwrite=True)
    assert same(open_cohort(cohort)["ana"], OTHER) and not (cohort / "labels" / "ana.nii.gz").exists()
