from dataclasses import replace
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from rsa import RSAError, Scan
from rsa.core.device import generator
from rsa.data.augment import Sampler, augment
from rsa.data.cohort import open_cohort
from rsa.data.grid import Grid, choose_grid, preflight
from rsa.data.labels import on_grid_of, tumour
from rsa.data.phantom import patient
from rsa.data.scans import from_reoriented, reoriented, voxel_size
from rsa.data.slices import Example, to_mask, to_slices
from rsa.data.volumes import from_nifti, read_scan, write_scan
from rsa.profiles import load_settings

GRID = Grid(pixel_mm=1.4, resize=0, window=(48, 80), field_mm=(67.2, 112))


def oblique():
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, -0.15, 0.05) * [0.5, 0.8, 2], [10, -20, 30])
    return nib.Nifti1Image(np.random.default_rng(0).random((30, 20, 4), np.float32), affine)


def test_all_48_storage_orders_give_the_same_slices_and_come_back():
    first = from_nifti(oblique(), "a")
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        scan = from_nifti(oblique().as_reoriented(np.column_stack([order, signs])), "a")
        assert np.array_equal(reoriented(scan), reoriented(first)) and voxel_size(scan) == (2, 0.8, 0.5)
        assert np.array_equal(from_reoriented(reoriented(scan), scan).voxels, scan.voxels)
        assert np.array_equal(on_grid_of(first, scan).voxels, first.voxels)


def test_the_axial_view_is_simpleitks_lps(tmp_path):
    nib.save(oblique(), path := tmp_path / "a.nii.gz")
    expected = sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS"))
    assert np.array_equal(reoriented(read_scan(path, "a")), expected)


@pytest.mark.parametrize(
    ("qform", "sform", "unit"), [(1, 1, "mm"), (1, 0, "mm"), (0, 2, "mm"), (0, 0, "mm"), (1, 1, "micron")]
)
def test_a_mask_overlays_its_scan_and_carries_no_header_text(tmp_path, qform, sform, unit):
    image = oblique()
    image.header.set_qform(image.affine, qform)
    image.header.set_sform(image.affine, sform)
    image.header.set_xyzt_units(unit)
    image.header["descrip"] = b"Jane Doe"
    nib.save(nib.Nifti1Image(image.dataobj, None, image.header), tmp_path / "scan.nii")
    write_scan(to_mask(torch.ones(4, 1, 5, 5), read_scan(tmp_path / "scan.nii", "a")), tmp_path / "mask.nii")
    scan, mask = (sitk.ReadImage(tmp_path / name) for name in ("scan.nii", "mask.nii"))
    for geometry in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(mask, geometry)() == pytest.approx(getattr(scan, geometry)())
    assert np.allclose(nib.load(tmp_path / "mask.nii").affine, nib.load(tmp_path / "scan.nii").affine)
    assert b"Jane" not in (tmp_path / "mask.nii").read_bytes() and sitk.GetArrayFromImage(mask).min() == 1


def test_slices_do_not_depend_on_pixel_size_or_intensity_scale():
    scan, _ = patient("a", "ceT1")
    finer = Scan("a", 7.0 * scan.voxels.repeat(2, axis=0) - 300, scan.affine @ np.diag([0.5, 1, 1, 1]))
    one, other = (torch.stack([each.image for each in to_slices(version, GRID)]) for version in (scan, finer))
    assert one.shape == (28, 1, 48, 80) and (one - other).abs().mean() < 0.005


def test_the_grid_is_never_finer_than_the_source_and_keeps_to_the_budget():
    settings = load_settings("gpu").grid
    assert choose_grid([(128, 128)], [(1.8, 1.8)], settings).pixel_mm == 1.8
    assert choose_grid([(160, 272)], [(0.41, 0.41)], settings).pixel_mm == 0.65
    assert choose_grid([(1000, 1000)], [(0.48, 0.48)], settings).pixel_mm == 480 / 320


@pytest.mark.parametrize(
    "voxels", [np.full((30, 30, 2), np.nan), np.ones((30, 30, 2)), np.tile([np.inf, 1, np.nan, 5], (30, 30, 1))]
)
def test_odd_voxels_give_finite_slices(voxels):
    assert all(0 <= each.image.min() <= each.image.max() <= 1 for each in to_slices(Scan("a", voxels, np.eye(4)), GRID))


def test_a_placeholder_slice_is_fitted_to_the_source_unless_its_spacing_is_given(capsys):
    scan = Scan("a", np.random.default_rng(0).random((448, 448)), np.diag([-1, -1, 1, 1]))
    preflight(open_cohort(scan), GRID, spacing=0.5)
    (given,) = to_slices(scan, GRID, spacing=0.5)
    assert given.image.shape == (1, 160, 160) and not capsys.readouterr().err
    preflight(open_cohort(scan), GRID, spacing=None)
    (fitted,) = to_slices(scan, GRID)
    assert fitted.image.shape == (1, 80, 80) and "placeholder" in capsys.readouterr().err
    assert to_mask(fitted.image[None].float(), scan).voxels.shape == (448, 448)


def test_a_placeholder_slice_of_a_whole_head_is_not_squeezed_into_a_crop():
    head = Scan("a", np.hypot(*np.mgrid[-224:224, -224:224]) < 200, np.eye(4))
    assert to_slices(head, GRID)[0].image.shape[1] * 1.4 == pytest.approx(220, abs=1)
    assert to_slices(head, GRID.model_copy(update={"field_mm": (252, 252)}))[0].image.shape[1] == 180


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_an_absurd_pixel_size_is_refused(size):
    with pytest.raises(RSAError, match="--spacing"):
        to_slices(Scan("a", np.ones((64, 64, 2)), np.diag([size, size, 1, 1])), GRID)


def test_rounding_noise_between_a_scan_and_its_label_is_accepted_and_an_offset_is_not():
    scan = from_nifti(oblique(), "a")
    on_grid_of(scan, replace(scan, affine=scan.affine + 1e-5))
    with pytest.raises(RSAError, match="different grids"):
        on_grid_of(scan, replace(scan, affine=scan.affine + 0.5 * np.eye(4, k=3)))


def test_labels_are_binary_however_they_are_saved():
    _, label = patient("a", "ceT1")
    for voxels in (label.voxels * 255, label.voxels > 0, label.voxels + 1e-6, np.where(label.voxels, 1, np.nan)):
        assert np.array_equal(tumour(replace(label, voxels=voxels)), tumour(label))


def test_phantom_patients_are_seeded_varied_and_have_the_side_asked_for():
    assert np.array_equal(patient("a", "hrT2")[0].voxels, patient("a", "hrT2")[0].voxels)
    assert not np.array_equal(patient("a", "hrT2")[1].voxels, patient("a", "hrT2", seed=1)[1].voxels)
    left, none = (tumour(patient("a", "ceT1", sides=sides)[1]) for sides in (["left"], []))
    assert left[..., 80:].any() and not left[..., :80].any() and not none.any()


def test_augmentation_moves_the_label_with_the_image_and_finds_a_tumour_in_a_large_slice():
    label = torch.zeros(1, 200, 150, dtype=torch.bool)
    label[0, 20:34, 110:124] = True
    settings = load_settings("cpu", source_augment_gamma=1).source_augment
    images, labels = augment([Example(label.float(), label)] * 40, (48, 64), settings, generator(0))
    assert torch.equal(images > 0.5, labels > 0) and labels.flatten(1).any(1).float().mean() > 0.85


def test_with_no_distortion_a_batch_is_the_slice_or_its_mirror_at_the_asked_share():
    image, settings = torch.rand(1, 16, 24, generator=generator(0)), load_settings("paper", source_augment_rotation=0)
    examples = [Example(image, image > 0.5)] + [Example(image, image > 1)] * 9
    images, labels = Sampler(examples, (16, 24), settings.source_augment, 0.6)(400, generator(1))
    same, mirrored = ((images - version).abs().amax((1, 2, 3)) < 1e-4 for version in (image, image.flip(-1)))
    assert (same | mirrored).all() and same.float().mean() == pytest.approx(0.5, abs=0.1)
    assert labels.flatten(1).any(1).float().mean() == pytest.approx(0.6, abs=0.1)
