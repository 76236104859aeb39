"""Padding, hot patches and CT."""

import numpy as np
import pytest
from scipy import ndimage

import rsa
from rsa.data.grid import Grid, source_grid
from rsa.data.intensity import displayed, intensity_remarks, is_hounsfield, scaled
from rsa.data.phantom import patient
from rsa.data.scans import from_reoriented, reoriented
from rsa.data.slices import to_slices
from rsa.profiles import load_settings
from rsa.report.measurements import midline


def by_percentiles(voxels):
    voxels = voxels.astype(np.float32)
    low, high = np.percentile(voxels, [0.5, 99.5]).tolist()
    return ((voxels - low) / (high - low or 1)).clip(0, 1)


@pytest.fixture(scope="module", params=["ceT1", "hrT2"])
def scan(request):
    return patient("a", request.param)[0]


@pytest.fixture
def clean(scan):
    return reoriented(scan).astype(np.float32)


def patch(shape, share):
    marked = np.zeros(shape, bool)
    marked[:, 5 : 5 + round(shape[1] * share**0.5), 9 : 9 + round(shape[2] * share**0.5)] = True
    return marked


def disc(shape):
    rows, columns = np.mgrid[-1 : 1 : shape[1] * 1j, -1 : 1 : shape[2] * 1j]
    return np.broadcast_to(np.hypot(rows, columns) < 1, shape)


def test_a_clean_scan_is_scaled_by_its_percentiles(scan, clean):
    assert np.array_equal(scaled(clean), by_percentiles(clean)) and not intensity_remarks(scan)


@pytest.mark.parametrize("cohort", ["vs-mini/source", "vs-mini/target", "lgg/target", "abdomen/target", "vs-slices"])
def test_real_fluid_fat_and_air_are_not_taken_for_faults(real_data, cohort):
    scans = rsa.open_cohort(real_data / cohort)
    for case in list(scans)[:5]:
        voxels = reoriented(scans[case])
        assert np.array_equal(scaled(voxels), by_percentiles(voxels))


@pytest.mark.parametrize(("value", "width"), [(-1024, 1), (-1024, 8), (-32768, 130), (-50, 8), (np.nan, 8)])
def test_padding_is_black_and_changes_nothing_else(clean, value, width):
    padded = scaled(np.pad(clean, [(0, 0), (width, width), (width, width)], constant_values=value))
    assert np.array_equal(padded[:, width:-width, width:-width], by_percentiles(clean)) and not padded[:, 0].any()


def test_padding_may_be_zero_or_positive_or_of_two_values(clean):
    twice = np.pad(np.pad(clean, 3, constant_values=-1024), 3, constant_values=-3024)
    for padded in (np.pad(clean + 5000, 6), np.pad(clean + 5000, 6, constant_values=100), twice):
        assert np.allclose(scaled(padded)[6:-6, 6:-6, 6:-6], by_percentiles(clean), atol=1e-5)


def test_a_round_field_of_view_is_scaled_by_what_it_shows_even_with_a_blurred_rim(clean):
    inside = disc(clean.shape)
    rounded = np.where(inside, clean, -1024)
    assert np.array_equal(scaled(rounded)[inside], by_percentiles(clean[inside]))
    blurred = ndimage.shift(rounded, (0, 0.3, 0.4), order=1, mode="nearest")
    assert np.abs(scaled(blurred)[blurred >= 0] - by_percentiles(blurred[blurred >= 0])).max() < 1e-6


@pytest.mark.parametrize(("share", "times"), [(0.003, 30), (0.01, 2), (0.01, 1000), (0.04, 3), (0.08, 30)])
def test_a_hot_patch_is_white_and_changes_nothing_else(clean, share, times):
    hot = patch(clean.shape, share)
    result = scaled(np.where(hot, times * clean.max(), clean))
    assert np.array_equal(result[~hot], by_percentiles(clean[~hot])) and result[hot].min() == 1


def test_scattered_spikes_and_a_patch_that_fades_into_the_tissue_are_hot_too(clean):
    spikes = np.random.default_rng(0).random(clean.shape) < 0.02
    assert np.array_equal(scaled(np.where(spikes, 30000, clean))[~spikes], by_percentiles(clean[~spikes]))
    flare = 20 * clean.max() * ndimage.gaussian_filter(patch(clean.shape, 0.01).astype(float), 2)
    elsewhere, usual = flare == 0, np.median(by_percentiles(clean)[flare == 0])
    assert np.median(by_percentiles(clean + flare)[elsewhere]) < 0.15 * usual
    assert np.median(scaled(clean + flare)[elsewhere]) == pytest.approx(usual, rel=0.35)


def test_a_small_head_in_much_air_is_not_a_hot_patch(clean):
    noisy = np.abs(np.random.default_rng(0).normal(0, 5, (28, 240, 240))).astype(np.float32)
    noisy[:, 100:140, 100:150] = clean[:, 30:70, 50:100] + 200
    blank = np.where(noisy > 100, noisy - 200, 0)
    assert all(np.array_equal(scaled(voxels), by_percentiles(voxels)) for voxels in (noisy, blank))


def test_odd_volumes_are_scaled_without_a_warning(recwarn):
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = random.choice([1, 2, 7, 40], 3)
        voxels = random.standard_cauchy(shape) * 10.0 ** random.integers(-3, 6)
        for value in random.choice([np.nan, np.inf, -np.inf, 0, -1024, 3e4], random.integers(4)):
            voxels[random.random(shape) < random.random() ** 2] = value
        result = scaled(voxels)
        assert result.shape == voxels.shape and result.min() >= 0 and result.max() <= 1
    assert not recwarn


def test_pictures_and_the_midline_ignore_padding_and_hot_patches_and_both_get_a_remark(scan, clean):
    lopsided = np.pad(scan.voxels, [(0, 60), (0, 0), (0, 0)], constant_values=-1024)
    lopsided[-30:, :40, 10:14] = 30000
    spoilt = rsa.Scan("a", lopsided, scan.affine)
    assert midline(spoilt) == pytest.approx(midline(scan), abs=0.1)
    tissue = ~np.isin(reoriented(spoilt)[11], [-1024, 30000])
    assert np.array_equal(displayed(spoilt, [11])[0][tissue], displayed(scan, [11]).ravel())
    assert [remark.split()[1] for remark in intensity_remarks(spoilt)] == ["padding", "voxels"]


def ct(outside=-1024):
    """An abdomen in Hounsfield units, with labels for its liver (1) and a vertebra (2)."""
    rows, columns = np.mgrid[-1:1:80j, -1:1:80j]
    radius, liver, bone = (
        np.hypot(rows, columns),
        np.hypot(rows, columns - 0.25) < 0.2,
        np.hypot(rows - 0.4, columns) < 0.1,
    )
    section = np.select([liver, bone, radius < 0.6, radius < 0.75], [100.0, 700, 40, -100], -1000)
    voxels = ndimage.gaussian_filter(section, 0.6)[..., None] + np.random.default_rng(0).normal(0, 12, (80, 80, 6))
    voxels = np.where(radius[..., None] < 1, voxels.clip(-1024), outside).astype(np.int16)
    affine = np.diag([3, 3, 8, 1])
    return rsa.Scan("ct", voxels, affine), rsa.Scan("ct", np.dstack([liver + 2 * bone] * 6), affine)


@pytest.mark.parametrize("outside", [-1024, -2048, -3024])
def test_ct_is_recognised_and_shown_through_the_soft_tissue_window(outside):
    scan, _ = ct(outside)
    voxels = reoriented(scan)
    assert np.allclose(scaled(voxels), ((voxels + 160) / 400).clip(0, 1), atol=1e-6)
    assert intensity_remarks(scan) == ["in Hounsfield units, which are scaled as CT"]


def test_mr_is_not_ct_however_it_is_padded_or_shifted(clean):
    for voxels in (clean, clean / clean.max() * 150, clean - clean.mean(), clean - 1024):
        padded = np.pad(voxels, 4, constant_values=-1024)
        blurred = ndimage.shift(padded, (0, 0.3, 0.4), order=1, mode="nearest")
        assert not any(is_hounsfield(version) for version in (voxels, padded, blurred))


def grid_for(scan, label, value):
    labels = rsa.open_cohort(label, "labels", label=value)
    return source_grid(rsa.open_cohort(scan), labels, load_settings("cpu").grid)


def test_the_window_takes_in_what_a_ct_source_labels():
    assert grid_for(*ct(), 1).window_hu == (-160, 240)
    assert grid_for(*ct(), 2).window_hu == (-160, pytest.approx(700, abs=40))


def test_each_scan_is_scaled_as_what_it_is_whatever_the_source_was(scan):
    abdomen, label = ct()
    from_ct, from_mr = grid_for(abdomen, label, 1), grid_for(*patient("b", "ceT1"), 1)
    format_1 = Grid(**from_ct.model_dump(include={"pixel_mm", "resize", "window", "field_mm"}))

    def middle(scan, grid):
        return to_slices(scan, grid.model_copy(update={"pixel_mm": 3}))[3].image[0].numpy()

    liver = reoriented(label)[3] == 1
    for grid in (from_ct, from_mr):
        assert np.median(middle(abdomen, grid)[liver]) == pytest.approx(0.65, abs=0.01)
    assert np.allclose(middle(abdomen, format_1), by_percentiles(reoriented(abdomen))[3], atol=1e-3)
    assert np.array_equal(middle(scan, from_ct), middle(scan, format_1))


@pytest.mark.parametrize(
    ("case", "voxels", "affine"),
    [
        (7, [[1, 2]], np.eye(4)),
        (None, [[1, 2]], np.eye(4)),
        ("a", [[1, 2], [3]], np.eye(4)),
        ("a", "scan.nii", np.eye(4)),
        ("a", None, np.eye(4)),
        ("a", [[1j]], np.eye(4)),
        ("a", [[1, 2]], None),
        ("a", [[1, 2]], np.eye(3)),
        ("a", [[1, 2]], [["a"] * 4] * 4),
    ],
)
def test_a_scan_made_of_nonsense_is_refused(case, voxels, affine):
    with pytest.raises(rsa.RSAError):
        rsa.Scan(case, voxels, affine)


def test_a_scan_may_be_made_of_lists(scan):
    listed = rsa.Scan("a", scan.voxels.tolist(), scan.affine.tolist())
    assert np.array_equal(from_reoriented(reoriented(listed), listed).voxels, scan.voxels)
