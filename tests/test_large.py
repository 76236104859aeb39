"""Large scans are worked through in pieces, and those that would be too large are refused from their headers."""

import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rsa
from rsa.data.cohort import open_cohort
from rsa.data.grid import Grid, preflight
from rsa.data.intensity import scaled
from rsa.data.slices import image_slices


def header_only(path, shape, sizes):
    header = nib.Nifti1Image(np.zeros((1, 1, 1), np.uint8), np.diag([*sizes, 1.0])).header
    header.set_data_shape(shape)
    header["vox_offset"] = 352
    with path.open("wb") as file:
        header.write_to(file)
        file.truncate(352 + np.prod(shape))


def test_a_small_file_with_a_huge_field_is_refused_before_it_is_read(tmp_path):
    header_only(tmp_path / "wide.nii", (16, 16, 1000), (62.5, 62.5, 1))
    grid = Grid(pixel_mm=1.64, resize=0, window=(96, 96), field_mm=(210, 210), plane="axial")
    with pytest.raises(rsa.RSAError, match=r"wide, on the model's grid, would have \(1000, 610, 610\)"):
        preflight(open_cohort(tmp_path).sliced(grid.slicing), grid, None)


@pytest.mark.parametrize(("slices", "ahead"), [(40, 6), (300, 1), (2048, 0)])
def test_fewer_scans_are_read_ahead_the_larger_they_are(tmp_path, slices, ahead):
    header_only(tmp_path / "scan.nii", (512, 512, slices), (0.4, 0.4, 1))
    assert open_cohort(tmp_path).room_ahead() == ahead


def test_a_long_scan_is_scaled_as_a_whole_with_no_whole_copy():
    voxels = np.random.default_rng(0).integers(0, 200, (600, 256, 256), np.uint8)
    voxels[:300] //= 2
    tracemalloc.start()
    images = image_slices(voxels, (32, 32), None, stretch=False)["images"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * voxels.size, "a copy in float32 takes 4 bytes a voxel"
    expected = F.interpolate(torch.from_numpy(scaled(voxels))[:, None], (32, 32), mode="bilinear", antialias=True)
    assert torch.equal(images, expected.half())
