"""The SEG that we write, read back by highdicom."""

from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest
from dicom_inputs import edit, enhanced, small

import rsa
from rsa.data.classes import Class
from rsa.data.dicom.headers import dataset_of
from rsa.data.dicom.seg import codes_for, write_seg
from rsa.data.dicom.survey import survey
from rsa.data.scanner import write_series

SCAN, LABEL = small()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom's, on the values that we spoil


def written(folder, mask=LABEL, **options):
    ((series,),) = survey(folder / "in").patients.values()
    write_seg(mask, series, folder / "seg.dcm", **options)
    return hd.seg.segread(folder / "seg.dcm")


def voxels_of(seg, paths):
    uids = [pydicom.dcmread(path).SOPInstanceUID for path in paths]
    return seg.get_pixels_by_source_instance(uids, combine_segments=True, assert_missing_frames_are_empty=True).T


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PatientBirthDate", "***"),
        ("PatientBirthDate", "00000000"),
        ("StudyDate", "2001-02-03"),
        ("StudyDate", "20010230"),
        ("StudyTime", "XXXXXX"),
        ("StudyTime", "256199"),
        ("PatientSex", "U"),
        ("PatientSex", "ANONYMOUS"),
        ("ReferringPhysicianName", "x" * 80),
    ],
)
def test_an_anonymisers_value_is_left_empty_and_its_field_named(tmp_path, capsys, name, value):
    paths = write_series(SCAN, tmp_path / "in", **{name: value})
    seg = written(tmp_path)
    log = capsys.readouterr().err
    assert np.array_equal(voxels_of(seg, paths), LABEL.voxels) and not seg.get(name)
    assert name in log and f" {value}" not in log


@pytest.mark.parametrize(
    "fields",
    [
        {"PatientName": "Ångström^Zoë=山田^太郎", "PatientBirthDate": "19570412", "PatientSex": "F"},
        {"PatientName": "a^b^c^d^e^f^g", "StudyTime": "101142.86"},
        {"PatientID": "x" * 70, "AccessionNumber": "y" * 30},
        {"StudyInstanceUID": "1.02.anon"},
        {"FrameOfReferenceUID": "anon"},
    ],
)
def test_names_and_ids_are_copied_as_they_are(tmp_path, fields):
    paths = write_series(SCAN, tmp_path / "in", **fields)
    seg = written(tmp_path)
    assert np.array_equal(voxels_of(seg, paths), LABEL.voxels)
    assert {name: str(seg.get(name)) for name in fields} == fields


@pytest.mark.parametrize(
    "fields",
    [
        {"FrameOfReferenceUID": ...},
        {"SliceThickness": ...},
        {"SpacingBetweenSlices": -2},
        {"SeriesNumber": -5},
        {"Modality": ...},
        {"SpecificCharacterSet": "ISO IR 100"},
    ],
)
def test_a_seg_can_do_without_other_fields(tmp_path, fields):
    paths = write_series(SCAN, tmp_path / "in")
    for path in paths:
        edit(path, **fields)
    assert np.array_equal(voxels_of(written(tmp_path), paths), LABEL.voxels)


@pytest.mark.parametrize(("decimals", "jitter"), [(2, 0), (3, 0), (6, 1e-5), (4, 3e-4)])
def test_rounded_directions_give_a_seg_in_the_same_place(tmp_path, decimals, jitter):
    paths, random = write_series(SCAN, tmp_path / "in"), np.random.default_rng(0)
    exact = np.array(pydicom.dcmread(paths[0]).ImageOrientationPatient)
    for path in paths:
        edit(path, ImageOrientationPatient=(exact + random.uniform(-jitter, jitter, 6)).round(decimals).tolist())
    seg = written(tmp_path)
    shared = seg.SharedFunctionalGroupsSequence[0]
    assert np.array_equal(voxels_of(seg, paths), LABEL.voxels)
    assert np.allclose(shared.PlaneOrientationSequence[0].ImageOrientationPatient, exact, atol=10**-decimals + jitter)


@pytest.mark.parametrize(
    ("name", "value"),
    [("StudyInstanceUID", ...), ("SeriesInstanceUID", ""), ("SOPInstanceUID", ...), ("SOPInstanceUID", "1.2")],
)
def test_a_seg_that_could_refer_to_nothing_is_refused_by_field(tmp_path, name, value):
    for path in write_series(SCAN, tmp_path / "in"):
        edit(path, **{name: value})
    with pytest.raises(rsa.RSAError, match=name):
        written(tmp_path)
    assert not (tmp_path / "seg.dcm").exists()


def test_an_enhanced_file_may_give_each_frame_its_direction(tmp_path):
    whole = enhanced(SCAN, tmp_path / "in")
    for frame in whole.PerFrameFunctionalGroupsSequence:
        frame.update(whole.SharedFunctionalGroupsSequence[0])
    whole.SharedFunctionalGroupsSequence = [dataset_of()]
    whole.save_as(tmp_path / "in" / "whole.dcm")
    frames = written(tmp_path).get_pixels_by_source_frame(
        whole.SOPInstanceUID, [5, 6, 1, 2, 3, 4], assert_missing_frames_are_empty=True
    )
    assert np.array_equal(frames[..., 0].T, LABEL.voxels)


def test_each_class_is_a_named_segment_even_if_it_is_empty(tmp_path):
    paths = write_series(SCAN, tmp_path / "in")
    classes = (Class("tumour", (4, 2)), Class("spleen", (9,)), Class("right kidney", (300,)))
    segments = np.random.default_rng(0).choice([0, 1, 3], SCAN.voxels.shape)
    seg = written(tmp_path, replace(LABEL, voxels=np.array([0, 4, 9, 300])[segments]), classes=classes)
    assert np.array_equal(voxels_of(seg, paths), segments)
    assert [(one.segment_label, one.segmented_property_type.meaning) for one in seg.SegmentSequence] == [
        ("tumour (model-labelled)", "Neoplasm"),
        ("spleen (model-labelled)", "Spleen"),
        ("right kidney (model-labelled)", "Kidney"),
    ]


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("Schwannoma", "Neoplasm"),
        ("GTV_1", "Neoplasm"),
        ("cochlea", "Cochlea"),
        ("2", "Tissue"),
        ("stomach", "Stomach"),
    ],
)
def test_only_a_tumour_is_coded_as_one(name, meaning):
    assert codes_for(name)[1].meaning == meaning
