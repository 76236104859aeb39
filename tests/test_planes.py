"""The plane in which scans are sliced, and which way up."""

import json
from dataclasses import replace
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import rsa
from rsa.data.classes import Class, class_masks
from rsa.data.cohort import pair
from rsa.data.grid import Grid, geometry_remarks, source_grid
from rsa.data.phantom import patient
from rsa.data.planes import Slicing
from rsa.data.scans import from_reoriented, plane_name, reoriented, side_letters, voxel_size
from rsa.data.slices import label_slices, to_mask, to_slices
from rsa.data.volumes import write_scan
from rsa.methods import load_grid
from rsa.profiles import load_settings
from rsa.report.measurements import measure, measure_classes
from rsa.verbs import cli

ORDERS = [np.column_stack(turn) for turn in product(permutations(range(3)), product((1, -1), repeat=3))]
FORMAT_1 = Grid(pixel_mm=1.4, resize=0, window=(48, 80), field_mm=(67.2, 112))


def stored(scan, order):
    image = nib.Nifti1Image(scan.voxels, scan.affine, dtype=np.float32).as_reoriented(order)
    return replace(scan, voxels=np.asarray(image.dataobj), affine=image.affine, header=None)


def tilted(scan, *degrees):
    turn = Rotation.from_euler("zxy", degrees, degrees=True).as_matrix()
    return replace(scan, affine=nib.affines.from_matvec(turn) @ scan.affine)


def numbered(sizes=(1, 1, 5), shape=(12, 14, 4)):
    return rsa.Scan("a", np.arange(np.prod(shape), dtype=np.int16).reshape(shape), np.diag([*sizes, 1]))


def grid_of(scans, plane=None):
    cohort = rsa.open_cohort([replace(scan, case=str(number)) for number, scan in enumerate(scans)])
    return source_grid(cohort, cohort, load_settings("cpu").grid, plane=plane)


def seen(scan, slicing):
    return reoriented(replace(scan, slicing=slicing))


def steps(scan):
    """How the position in the patient changes from one slice, row and column to the next, found from the voxels."""
    view = reoriented(scan)
    corners = [view[0, 0, 0], view[1, 0, 0], view[0, 1, 0], view[0, 0, 1]]
    positions = nib.affines.apply_affine(scan.affine, [np.argwhere(scan.voxels == value)[0] for value in corners])
    return positions[1:] - positions[0]


@pytest.mark.parametrize("degrees", [(45, 0, 0), (0, 45, 0), (45, 45, 45), (45, 90, 0), (30, 60, 0), (0, 0, 90)])
@pytest.mark.parametrize("sizes", [(1, 1, 5), (1.1, 1.1, 1.1)])
def test_storage_order_and_rounding_do_not_matter_even_midway_between_two_axes(degrees, sizes):
    scan, random = tilted(numbered(sizes), *degrees), np.random.default_rng(0)
    for order in ORDERS:
        other = stored(scan, order)
        other = replace(other, affine=other.affine + random.normal(0, 1e-6, (4, 4)))
        assert np.array_equal(reoriented(other), reoriented(scan))
        assert np.array_equal(from_reoriented(reoriented(other), other).voxels, other.voxels)


def test_a_stack_in_any_direction_is_cut_as_it_was_scanned_and_never_mirrored():
    random = np.random.default_rng(0)
    for _ in range(60):
        source, target = (tilted(numbered(), *random.uniform(-180, 180, 3)) for _ in range(2))
        target = replace(stored(target, ORDERS[random.integers(48)]), slicing=grid_of([source]).slicing)
        assert voxel_size(target) == (5, 1, 1) and np.linalg.det(steps(target)) < 0


def test_like_scans_are_turned_alike_in_the_source_and_the_target():
    random = np.random.default_rng(1)
    for _ in range(15):
        usual = random.uniform(-180, 180, 3)
        scans = [tilted(tilted(numbered(), *random.uniform(-15, 15, 3)), *usual) for _ in range(10)]
        scans = [stored(scan, ORDERS[random.integers(48)]) for scan in scans]
        slicing = grid_of(scans[:6]).slicing
        assert all(np.array_equal(seen(scan, slicing), seen(scans[0], slicing)) for scan in scans)


@pytest.mark.parametrize(
    ("sizes", "plane", "letters", "down", "across"),
    [
        ((1, 1, 5), "axial", ("R", "L"), [0, -1, 0], [-1, 0, 0]),
        ((1, 5, 1), "coronal", ("R", "L"), [0, 0, -1], [-1, 0, 0]),
        ((5, 1, 1), "sagittal", ("A", "P"), [0, 0, -1], [0, -1, 0]),
    ],
)
def test_under_an_axial_source_each_stack_is_shown_as_a_radiologist_views_it(sizes, plane, letters, down, across):
    for degrees in [(0, 0, 0), (6, -7, 8), (-6, 7, -8)]:
        scan = tilted(numbered(sizes), *degrees)
        assert (plane_name(scan), side_letters(scan)) == (plane, letters)
        assert steps(scan)[1:].round().tolist() == [down, across]


def test_a_nearly_isotropic_scan_takes_the_sources_plane_unless_one_is_asked_for():
    cube, coronal = numbered((1.2, 1, 1), (12, 12, 12)), grid_of([numbered((1, 5, 1), (12, 4, 12))])

    def plane(scan, grid):
        return plane_name(replace(scan, slicing=grid.slicing))

    assert (plane(cube, coronal), plane(cube, grid_of([cube]))) == ("coronal", "axial")
    assert plane(numbered(), coronal) == "axial"
    assert plane(cube, coronal.in_plane("sagittal")) == plane(numbered(), grid_of([cube], "sagittal")) == "sagittal"
    with pytest.raises(rsa.RSAError, match="--plane takes"):
        coronal.in_plane("transverse")


def test_a_single_slice_or_a_slab_without_geometry_is_not_cut_across():
    sagittal = grid_of([numbered((5, 1, 1), (4, 12, 12))])
    for shape in [(40, 30), (40, 30, 1), (40, 30, 3)]:
        scan = numbered((1, 1, 1), shape)
        assert np.array_equal(seen(scan, sagittal.slicing), seen(scan, FORMAT_1.slicing))
    assert seen(numbered((1, 1, 1), (40, 1, 30)), Slicing("axial")).shape == (1, 30, 40)


def test_a_grid_of_format_1_slices_axially_by_the_nearest_axes():
    random = np.random.default_rng(0)
    for _ in range(20):
        scan = tilted(numbered(), *random.uniform(-180, 180, 3))
        canonical = nib.as_closest_canonical(nib.Nifti1Image(scan.voxels, scan.affine)).get_fdata()
        assert np.array_equal(seen(scan, FORMAT_1.slicing), canonical[::-1, ::-1].T)


def test_the_stored_orientation_is_too_coarse_to_tell_patients_apart():
    one, other = (grid_of([tilted(numbered(), degrees, 0, 0)]) for degrees in (23, 24))
    assert one == other == Grid(**json.loads(one.model_dump_json()))


def test_a_label_is_turned_like_its_image_however_it_is_stored():
    scan = tilted(numbered(), 50, 70, 10)
    images = rsa.open_cohort(scan).sliced(Slicing("coronal"))
    for order in ORDERS[::5]:
        image, label = pair(images, rsa.open_cohort(stored(scan, order)), "a")
        assert np.array_equal(reoriented(image), reoriented(label))


def test_long_pixels_and_shear_get_a_remark_and_a_tilt_does_not():
    scan = numbered()
    sheared = replace(scan, affine=scan.affine + 1.6 * np.eye(4, k=1) * [[0], [1], [0], [0]])
    assert not geometry_remarks(tilted(scan, 20, 30, 40)) and np.array_equal(reoriented(sheared), reoriented(scan))
    assert "sheared" in geometry_remarks(sheared)[0]
    assert "long pixels" in geometry_remarks(replace(scan, slicing=Slicing("coronal")))[0]


def assert_one_mask_in_every_order(scan, grid):
    def sliced_and_masked(version):
        version = replace(version, slicing=grid.slicing)
        images = torch.stack([one.image for one in to_slices(version, grid)])
        return images, to_mask(images, version)

    images, mask = sliced_and_masked(scan)
    assert 0.01 < mask.voxels.mean() < 0.9
    for order in ORDERS:
        other_images, other_mask = sliced_and_masked(stored(scan, order))
        assert torch.equal(other_images, images) and np.array_equal(other_mask.voxels, stored(mask, order).voxels)


def test_an_oblique_phantom_gives_one_mask_in_all_48_storage_orders():
    scan = patient("a", "ceT1")[0]
    scan = replace(scan, voxels=scan.voxels[::2, ::2, ::4], affine=scan.affine @ np.diag([2, 2, 4, 1]))
    assert_one_mask_in_every_order(tilted(scan, 47, 65, 5), grid_of([tilted(scan, 40, 60, 0)]))


def test_real_hearts_are_turned_alike_and_give_one_mask_in_all_48_storage_orders(real_data):
    source, target = (rsa.open_cohort(real_data / "heart" / name) for name in ("source", "target"))
    grid = source_grid(source, rsa.open_cohort(real_data / "heart/source/labels"), load_settings("cpu").grid)
    for scan in source.geometries() + target.geometries():  # all are stored alike, so all must be turned alike
        marked = replace(scan, voxels=numbered().voxels, slicing=grid.slicing)
        assert np.array_equal(reoriented(marked), marked.voxels.T[:, ::-1])
    assert_one_mask_in_every_order(target["patient01"], grid)


def test_the_commands_follow_the_sources_orientation_and_the_plane_asked_for(tmp_path):
    scan, label = (tilted(part, 50, 80, 0) for part in patient("a", "ceT1"))
    for name, part in (("images", scan), ("labels", stored(label, ORDERS[21]))):
        (tmp_path / "in" / name).mkdir(parents=True)
        write_scan(part, tmp_path / "in" / name / "a.nii.gz")
    cohort = str(tmp_path / "in")
    assert (
        cli.main(["train", cohort, "--out", str(tmp_path / "b"), "--profile", "smoke", "--method", "source-only"]) == 0
    )
    assert sorted(load_grid(rsa.Bundle.open(tmp_path / "b")).field_mm) == pytest.approx((67.2, 112))
    masks = rsa.segment(tmp_path / "b", [scan, replace(stored(scan, ORDERS[30]), case="b")])
    assert masks["a"].voxels.any()
    assert np.array_equal(stored(masks["a"], ORDERS[30]).voxels, masks["b"].voxels)
    as_scanned, across = (rsa.evaluate([label], cohort, plane=plane).slice for plane in (None, "axial"))
    assert as_scanned.count == label.voxels.any((0, 1)).sum() and across.count == label.voxels.any((1, 2)).sum()


def test_several_classes_go_to_the_grid_and_back_and_are_measured_apart():
    classes = (Class("left", (7, 8)), Class("right", (300,)), Class("absent", (2,)))
    voxels = np.zeros((60, 40, 6), np.int16)
    voxels[10:20, 10:30, 1:3], voxels[20:30, 10:30, 1:3], voxels[30:50, 10:20, 1:5] = 7, 8, 300
    label = rsa.Scan("a", voxels, np.diag([0.5, 0.5, 3, 1]))
    coarse = label_slices(class_masks(reoriented(label), classes), (20, 30))["labels"]
    mask = to_mask(coarse, label, classes)
    assert coarse.shape == (6, 3, 20, 30) and np.array_equal(mask.voxels, np.where(voxels == 8, 7, voxels))
    left, right, absent = measure_classes(replace(label, voxels=np.ones_like(voxels)), mask, classes)
    assert (left.side, right.side, absent.side) == ("left", "right", "none")
    assert (left.volume_cm3, right.volume_cm3) == pytest.approx((0.6, 0.6))


def test_the_diameter_is_measured_in_the_plane_of_the_slices():
    voxels = np.zeros((5, 60, 60), np.uint8)
    voxels[2, 30, 10:50] = 1  # a rod from foot to head, in a sagittal stack
    rod = rsa.Scan("a", voxels, np.diag([4, 0.5, 0.5, 1]))
    assert measure(rod, rod).diameter_mm == 20
    assert measure(replace(rod, slicing=Slicing("axial")), rod).diameter_mm == 4
