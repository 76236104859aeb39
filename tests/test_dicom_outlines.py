"""RTSTRUCT and SEG as labels, against the masks that they were made from."""

import copy
from dataclasses import replace

import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_inputs import OBLIQUE, SAGITTAL, converted, edit, others_seg, small

import rsa
from rsa.data.dicom.headers import dataset_of
from rsa.data.dicom.seg import write_seg
from rsa.data.dicom.structures import Patch, Structure, fill
from rsa.data.dicom.survey import survey
from rsa.data.scanner import write_series, write_structures

SCAN, LABEL = small()
MOVED = replace(LABEL, voxels=np.roll(LABEL.voxels, 2, 0))
DOT = replace(LABEL, voxels=np.zeros_like(LABEL.voxels))
DOT.voxels[34:38, 24:28, 2:4] = 1


@pytest.fixture
def slices(tmp_path):
    return write_series(SCAN, tmp_path / "in")


def outlined(folder, change):
    """Write the label's RTSTRUCT with its list of contours changed."""
    path = write_structures({"GTV": LABEL}, folder / "in")
    dataset = pydicom.dcmread(path)
    region = dataset.ROIContourSequence[0]
    region.ContourSequence = change(list(region.ContourSequence))
    dataset.save_as(path)


def contour(points, kind="CLOSED_PLANAR"):
    numbers = np.ravel(points).round(4).tolist()
    return dataset_of(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=numbers)


def points_of(drawn):
    return np.reshape(drawn.ContourData, (-1, 3)).astype(float)


def closed(drawn):
    return np.vstack([points_of(drawn), points_of(drawn)[:1]])


CHANGES = {
    "interpolated": lambda every: [every[0], *(contour(points_of(one), "INTERPOLATED_PLANAR") for one in every[1:])],
    "xor": lambda every: [contour(points_of(one), "CLOSEDPLANAR_XOR") for one in every],
    "open but closing": lambda every: [contour(closed(one), "OPEN_PLANAR") for one in every],
    "one twice": lambda every: [*every, copy.deepcopy(every[0])],
    "all twice, turned and rounded": lambda every: (
        every + [contour(np.roll(points_of(one)[::-1], 5, 0).round(2)) for one in every]
    ),
    "twice, once with its first point repeated": lambda every: every + [contour(closed(one)) for one in every],
}


@pytest.mark.filterwarnings("ignore:The value length")  # INTERPOLATED_PLANAR is longer than its field allows
@pytest.mark.parametrize("change", CHANGES)
def test_every_way_to_store_the_contours_gives_one_label(tmp_path, capsys, slices, change):
    outlined(tmp_path, CHANGES[change])
    assert np.array_equal(converted(tmp_path, capsys)[1], LABEL.voxels)


def test_points_and_open_lines_are_left_out_and_said(tmp_path, capsys, slices):
    outlined(
        tmp_path,
        lambda every: [*every, contour(points_of(every[0])[:30], "OPEN_PLANAR"), contour([[0, 0, 0]], "POINT")],
    )
    _, mask, log = converted(tmp_path, capsys)
    assert np.array_equal(mask, LABEL.voxels) and "open lines" in log


def square(low, high, height=0.0):
    return np.array([[low, low, height], [high, low, height], [high, high, height], [low, high, height]], float)


def test_a_keyhole_leaves_its_hole():
    outer, inner = square(2, 12), square(5, 9)
    keyhole = Patch(np.vstack([outer, outer[:1], inner[::-1][-1:], inner[::-1]]))
    assert fill(Structure("ring", [keyhole]), rsa.Scan("a", np.zeros((20, 20, 1)), np.eye(4))).sum() == 100 - 16


@pytest.mark.parametrize(
    ("heights", "drawn_here", "slices"),
    [
        ([4, 6, 8, 10], False, 8),  # a CT whose planes are every second slice
        ([4, 6], False, 4),
        ([4.004, 5.996, 8.004, 9.996], False, 8),  # rounding opens no gap
        ([4, 5, 6, 7, 8, 9, 12, 15], False, 12),  # a CT of uneven slices
        ([4, 6, 8, 10], True, 8),  # drawn on every second slice
        ([4, 5, 9, 10], True, 4),  # two pieces
        ([4, 9], True, 2),
    ],
)
def test_each_plane_stands_for_its_own_slab(heights, drawn_here, slices):
    structure = Structure("box", [Patch(square(2, 12, height)) for height in heights])
    assert fill(structure, rsa.Scan("a", np.zeros((20, 20, 20)), np.eye(4)), drawn_here).sum() == 100 * slices


@pytest.mark.parametrize("has_ct", [True, False])
def test_outlines_of_a_planning_ct_label_the_mr_in_its_frame(tmp_path, capsys, slices, has_ct):
    finer = OBLIQUE @ nib.affines.from_matvec(np.diag([1, 1, 0.5]), [0, 0, -0.25])
    on_ct = rsa.Scan("ana", LABEL.voxels.repeat(2, axis=2), finer)
    if has_ct:
        write_series(on_ct, tmp_path / "in", "planning", Modality="CT", StudyInstanceUID="1.2")
    write_structures({"GTV": on_ct}, tmp_path / "in", "planning")
    image, mask, log = converted(tmp_path, capsys)
    assert np.array_equal(image, SCAN.voxels) and np.array_equal(mask, LABEL.voxels) and "frame of reference" in log


@pytest.mark.parametrize("fields", [{"FrameOfReferenceUID": "1.2"}, {"StudyInstanceUID": "1.2"}])
def test_outlines_of_another_frame_or_another_mr_study_are_not_borrowed(tmp_path, capsys, fields):
    write_series(SCAN, tmp_path / "in", **fields)
    write_series(small(seed=1)[0], tmp_path / "in", "t1")
    path = write_structures({"GTV": LABEL}, tmp_path / "in", "t1")
    _, mask, log = converted(tmp_path, capsys, "--sequence", "t2")
    assert mask is None and "RTSTRUCT not used" in log and str(path) in log


def test_a_series_own_outline_comes_before_a_borrowed_one_of_that_name(tmp_path, capsys, slices):
    write_structures({"GTV": LABEL}, tmp_path / "in")
    path = write_structures({"GTV": MOVED, "Cochlea": DOT}, tmp_path / "in", "planning")
    _, mask, log = converted(tmp_path, capsys)
    assert np.array_equal(mask, LABEL.voxels) and str(path) in log
    assert np.array_equal(converted(tmp_path, capsys, "--roi", "cochlea")[1], DOT.voxels)


@pytest.mark.parametrize("second", [{"GTV": LABEL}, {"gtv": LABEL}, {"GTV copy": LABEL}])
def test_a_structure_that_is_there_twice_counts_once(tmp_path, capsys, slices, second):
    write_structures({"GTV": LABEL, **second}, tmp_path / "in")
    write_structures(second, tmp_path / "in" / "again", SOPInstanceUID="1.2")
    assert np.array_equal(converted(tmp_path, capsys)[1], LABEL.voxels)


def test_two_versions_of_a_structure_are_refused_even_under_one_uid(tmp_path, capsys, slices):
    paths = [write_structures({"GTV": mask}, tmp_path / "in" / name) for name, mask in (("a", LABEL), ("b", MOVED))]
    log = converted(tmp_path, capsys, status=1)[2]
    assert all(str(path) in log for path in paths)


def test_separate_pieces_of_one_name_are_joined(tmp_path, capsys, slices):
    write_structures({"GTV": LABEL, "gtv": DOT}, tmp_path / "in")
    assert np.array_equal(converted(tmp_path, capsys)[1], LABEL.voxels | DOT.voxels)


def test_a_structure_set_needs_no_list_of_referenced_frames(tmp_path, capsys, slices):
    space = pydicom.dcmread(slices[0]).FrameOfReferenceUID
    regions = [dataset_of(ROINumber=1, ROIName="GTV", ReferencedFrameOfReferenceUID=space)]
    path = write_structures({"GTV": LABEL}, tmp_path / "in", StructureSetROISequence=regions)
    edit(path, ReferencedFrameOfReferenceSequence=...)
    assert np.array_equal(converted(tmp_path, capsys)[1], LABEL.voxels)


@pytest.mark.parametrize("affine", [OBLIQUE, SAGITTAL])
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_any_kind_of_seg_is_a_label(tmp_path, capsys, affine, kind):
    random = np.random.default_rng(0)
    scan = rsa.Scan("ana", SCAN.voxels[:39, :29], affine)  # frames that are no whole number of bytes
    values = random.integers(0, 3, scan.voxels.shape, np.uint8) * np.array([1, 0, 1, 0, 1, 0], np.uint8)
    frames = np.stack([values.T == 1, values.T == 2], -1)
    if kind == "FRACTIONAL":
        frames = np.where(frames, 0.6, 0.4)
    others_seg(write_series(scan, tmp_path / "in"), frames, tmp_path / "in" / "seg", ["GTV", "Oedema"], kind)
    assert "'GTV', 'Oedema'" in converted(tmp_path, capsys, status=1)[2]
    assert np.array_equal(converted(tmp_path, capsys, "--roi", "oedema")[1], values == 2)


def test_a_seg_of_a_coarser_series_is_resampled(tmp_path, capsys, slices):
    coarser = OBLIQUE @ nib.affines.from_matvec(2 * np.eye(3), [0.5, 0.5, 0.5])
    marked = np.zeros((20, 15, 3), np.uint8)
    marked[3:9, 2:5, 1] = 1
    paths = write_series(rsa.Scan("ana", marked, coarser), tmp_path / "ct", "planning", Modality="CT")
    others_seg(paths, marked.T, tmp_path / "in" / "seg.dcm")
    assert np.array_equal(converted(tmp_path, capsys)[1], np.kron(marked, np.ones((2, 2, 2))))


@pytest.mark.parametrize("mask", [MOVED, replace(MOVED, voxels=0 * MOVED.voxels)])
def test_our_own_seg_is_a_label_only_where_nothing_else_is(tmp_path, capsys, slices, mask):
    write_seg(mask, survey(tmp_path).patients["ana"][0], tmp_path / "in" / "ours.dcm")
    _, label, log = converted(tmp_path, capsys)
    assert np.array_equal(label, mask.voxels) and "Model-labelled" in log
    others_seg(slices, LABEL.voxels.T, tmp_path / "in" / "theirs.dcm")
    _, label, log = converted(tmp_path, capsys)
    assert np.array_equal(label, LABEL.voxels) and "SEG not used" in log and "ours.dcm" in log
    assert rsa.evaluate(LABEL, tmp_path / "in").patient.dice == 100
