"""Seeded damage to each kind of DICOM file: the result is right, or the file is named. Any other exception fails."""

import numpy as np
import pydicom
import pytest
from dicom_inputs import converted, edit, enhanced, others_seg, small
from pydicom.uid import ImplicitVRLittleEndian, RLELossless

import rsa
from rsa.data.choices import Request
from rsa.data.dicom.archive import open_archive
from rsa.data.scanner import write_series, write_structures

SCAN, LABEL = small()
TRIALS = 12


def resaved(path, syntax=None, open_ended=False):
    """The file in another encoding. Lists may be written with their length, or with a mark at their end."""
    dataset = pydicom.dcmread(path)
    for field in dataset.iterall():
        if field.VR == "SQ":
            field.is_undefined_length = open_ended
            for item in field.value:
                item.is_undefined_length_sequence_item = open_ended
    if syntax == RLELossless:
        dataset.compress(syntax, generate_instance_uid=False)
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path)
    return path


def victim(kind, folder):
    """Write a patient, and return the file to damage."""
    if kind == "enhanced":
        enhanced(SCAN, folder)
        return folder / "whole.dcm"
    paths = [path.rename(folder / f"IM{index}") for index, path in enumerate(write_series(SCAN, folder))]
    return {
        "first slice": lambda: paths[0],
        "last slice, implicit": lambda: resaved(paths[-1], ImplicitVRLittleEndian),
        "last slice, compressed": lambda: resaved(paths[-1], RLELossless),
        "RTSTRUCT": lambda: write_structures({"GTV": LABEL}, folder),
        "RTSTRUCT, implicit": lambda: resaved(write_structures({"GTV": LABEL}, folder), ImplicitVRLittleEndian, True),
        "SEG": lambda: others_seg(paths, LABEL.voxels.T, folder / "seg.dcm"),
    }[kind]()


IMAGES = ["first slice", "last slice, implicit", "last slice, compressed", "enhanced"]
DRAWINGS = ["RTSTRUCT", "RTSTRUCT, implicit", "SEG"]


def outcome(kind, folder):
    """The voxels that are read, if any, and all that is said."""
    try:
        found = open_archive(folder, "images" if kind in IMAGES else "labels", None, Request())
        scans = [entry.read(case) for case, entry in found.entries.items()]
    except rsa.RSAError as error:
        return None, str(error)
    assert len(scans) <= 1
    return scans[0].voxels if scans and not found.faults else None, " ".join(found.faults + found.unused)


def header_length(kind, content):
    return len(content) if "RTSTRUCT" in kind else content.rindex(b"\xe0\x7f\x10\x00")


@pytest.mark.parametrize("kind", IMAGES + DRAWINGS)
def test_a_file_that_is_cut_short_is_always_named(tmp_path, kind):
    path, random = victim(kind, tmp_path), np.random.default_rng(0)
    content = path.read_bytes()
    assert np.array_equal(outcome(kind, tmp_path)[0], (SCAN if kind in IMAGES else LABEL).voxels)
    lengths = [*random.integers(0, header_length(kind, content), TRIALS), *random.integers(0, len(content), 5)]
    for length in [0, 100, 132, 200, len(content) - 1, *lengths]:
        path.write_bytes(content[:length])
        voxels, said = outcome(kind, tmp_path)
        assert voxels is None and path.name in said, length


@pytest.mark.parametrize("kind", IMAGES + DRAWINGS)
def test_zeros_in_a_header_are_named_or_harmless(tmp_path, kind):
    path, random = victim(kind, tmp_path), np.random.default_rng(1)
    content, truth = path.read_bytes(), SCAN if kind in IMAGES else LABEL
    for start in [0, *random.integers(0, header_length(kind, content), TRIALS)]:
        zeros = bytes(min(random.choice([128, 512, 4096]), len(content) - start))
        path.write_bytes(content[:start] + zeros + content[start + len(zeros) :])
        voxels, said = outcome(kind, tmp_path)
        assert path.name in said if voxels is None else np.array_equal(voxels, truth.voxels), start


@pytest.mark.parametrize("kind", IMAGES + DRAWINGS)
def test_a_flipped_bit_in_a_header_never_drops_a_slice_in_silence(tmp_path, kind):
    """A flip may also make another valid number, which nothing can notice. So this holds the shape, not the values."""
    path, random = victim(kind, tmp_path), np.random.default_rng(2)
    content = path.read_bytes()
    for place in random.integers(0, header_length(kind, content), 2 * TRIALS):
        flipped = bytearray(content)
        flipped[place] ^= 1 << random.integers(8)
        path.write_bytes(flipped)
        voxels, said = outcome(kind, tmp_path)
        assert said if voxels is None else voxels.shape == SCAN.voxels.shape, place


@pytest.mark.parametrize(
    "fields", [{"PatientID": "anb"}, {"Rows": 14}, {"PixelSpacing": [0.8, 0.7]}, {"ImagePositionPatient": ...}]
)
def test_an_end_slice_with_a_wrong_field_is_named(tmp_path, capsys, fields):
    edit(write_series(SCAN, tmp_path / "in")[-1], **fields)
    image, _, log = converted(tmp_path, capsys, status=1)
    assert image is None and "t2-005.dcm" in log and not list(tmp_path.glob("out/images/*"))


def test_a_damaged_file_of_nobodys_holds_up_no_patient_but_fails_the_run(tmp_path, capsys):
    write_series(SCAN, tmp_path / "in" / "ana")
    (tmp_path / "in" / "lost.dcm").write_bytes(bytes(900))
    image, _, log = converted(tmp_path, capsys, status=1)
    assert np.array_equal(image, SCAN.voxels) and "lost.dcm" in log
