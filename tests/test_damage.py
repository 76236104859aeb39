"""Damaged files, in every format but DICOM: named wherever the format can tell, and never a traceback."""

import gzip
import os
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from rsa import RSAError, open_cohort
from rsa.data.volumes import read_scan

VOXELS = np.random.default_rng(0).integers(0, 1000, (24, 20, 12)).astype(np.int16)
AFFINE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, -0.15, 0.05) * [0.5, 0.8, 2], [10, -20, 30])
PACKED = ["a.nii.gz", "packed.nrrd", "packed.nhdr", "packed.mha", "packed.mhd"]
FORMATS = [*PACKED, "a.nii", "a.nrrd", "a.nhdr", "a.mha", "a.mhd"]


def write(folder, name):
    """The file to open, the file that holds its voxels, and where in that they start."""
    path = folder / name
    nib.save(nib.Nifti1Image(VOXELS, AFFINE), path if ".nii" in name else folder / ".source.nii")
    if ".nii" in name:
        return path, path, 10 if name in PACKED else 352
    image = sitk.ReadImage(folder / ".source.nii")
    for key in image.GetMetaDataKeys():
        image.EraseMetaData(key)
    sitk.WriteImage(image, path, useCompression=name in PACKED)
    if detached := list(folder.glob("*raw*")):
        return path, detached[0], 0
    end = b"\n\n" if name.endswith("nrrd") else b"LOCAL\n"
    return path, path, path.read_bytes().index(end) + len(end)


def outcome(path):
    """The voxels that were read, or None if the file was named."""
    try:
        return read_scan(path, "a").voxels
    except RSAError as error:
        assert str(path) in str(error)
        return None


def flipped(content, position, bit):
    return content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :]


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd, recwarn):
    yield
    assert capfd.readouterr() == ("", "") and not [w for w in recwarn if w.category is not DeprecationWarning]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_scan(tmp_path, name):
    scan = read_scan(write(tmp_path, name)[0], "a")
    assert np.array_equal(scan.voxels, VOXELS) and np.allclose(scan.affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_truncation_is_always_named(tmp_path, name):
    path, data, _ = write(tmp_path, name)
    content = data.read_bytes()
    anywhere = np.random.default_rng(1).integers(len(content), size=25)
    for length in [0, 1, 100, *anywhere, *range(len(content) - 9, len(content))]:
        data.write_bytes(content[:length])
        assert outcome(path) is None, length


@pytest.mark.parametrize("name", PACKED)
def test_damage_under_a_checksum_is_always_named(tmp_path, name):
    path, data, start = write(tmp_path, name)
    content, random = data.read_bytes(), np.random.default_rng(2)
    for position in random.integers(start + 10, len(content) - 12, size=30):
        data.write_bytes(flipped(content, position, random.integers(8)))
        assert outcome(path) is None, position
        data.write_bytes((content[:position] + bytes(4096) + content[position + 4096 :])[: len(content)])
        assert outcome(path) is None, position
    for position in range(len(content) - 4, len(content)):
        data.write_bytes(flipped(content, position, 0))
        assert outcome(path) is None, position


@pytest.mark.parametrize("name", FORMATS[1:])
def test_a_damaged_header_is_named_or_keeps_the_shape(tmp_path, name):
    path, data, start = write(tmp_path, name)
    content, random = path.read_bytes(), np.random.default_rng(3)
    named = 0
    for position in random.integers(start if data == path else len(content), size=60):
        for spoilt in (
            flipped(content, position, random.integers(8)),
            content[:position] + bytes(16) + content[position + 16 :],
        ):
            path.write_bytes(spoilt)
            voxels = outcome(path)
            named += voxels is None
            assert voxels is None or voxels.shape == VOXELS.shape, position
    assert named > 10


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"sform_code": 77}, "sform_code is 77"),
        ({"sizeof_hdr": 0}, "sizeof_hdr"),
        ({"datatype": 5}, "data code 5"),
        ({"sform_code": 0, "pixdim": [1, 0, 1, 1, 1, 1, 1, 1]}, "voxels measure 0.0"),
        ({"dim": [3, 24, 20, 11, 1, 1, 1, 1]}, "holds more than"),
        ({"dim": [3, 24, -20, 12, 1, 1, 1, 1]}, "shape"),
        ({"dim": [3, 8000, 8000, 8, 1, 1, 1, 1]}, "cut short"),
        ({"dim": [3, 8000, 8000, 9, 1, 1, 1, 1]}, "the limit is"),
    ],
)
def test_an_invalid_nifti_header_is_named(tmp_path, fields, expected):
    content = nib.Nifti1Image(VOXELS, AFFINE).to_bytes()
    header = nib.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + content[348:]))
    with pytest.raises(RSAError, match=expected):
        read_scan(tmp_path / "a.nii.gz", "a")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("a.mhd", "ElementSpacing", "ElementSpacinf"),
        ("a.mhd", "Offset", "offset"),
        ("a.mhd", "-10 20", "-10 2o"),
        ("a.mhd", "TransformMatrix = ", "\0" * 18),
        ("a.nhdr", "(-10,20,30)", "(-10,20,3o)"),
    ],
)
def test_illegible_geometry_is_named(tmp_path, name, old, new):
    path, *_ = write(tmp_path, name)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(RSAError, match="header is not valid"):
        read_scan(path, "a")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only text in a file's name")
def test_a_name_that_is_no_text_is_named(tmp_path):
    path = write(tmp_path, "a.mha")[0].rename(tmp_path / os.fsdecode(b"caf\xe9.mha"))
    with pytest.raises(RSAError, match="rename it"):
        read_scan(path, "a")


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("order", "<>")
def test_every_kind_of_nifti_is_read_as_nibabel_reads_it(tmp_path, kind, order):
    image = kind(VOXELS / 7, AFFINE, kind.header_class(endianness=order), dtype=np.int16)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a note"))
    nib.save(image, path := tmp_path / "a.nii.gz")
    scan, theirs = read_scan(path, "a"), nib.load(path)
    assert np.array_equal(scan.voxels, theirs.dataobj) and np.array_equal(scan.affine, theirs.affine)


def test_damage_is_named_in_an_image_that_nibabel_has_opened(tmp_path):
    path, *_ = write(tmp_path, "a.nii.gz")
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size - 6, 0))
    with pytest.raises(RSAError, match="damaged"):
        open_cohort({"a": nib.load(path)})


@pytest.mark.parametrize("name", ["a.nhdr", "a.mhd"])
def test_a_detached_header_reads_only_a_file_beside_it(tmp_path, name):
    (folder := tmp_path / "scans").mkdir()
    path, data, _ = write(folder, name)
    header, elsewhere = path.read_text(), data.rename(tmp_path / "a.raw")
    with pytest.raises(RSAError, match="raw', which is missing"):
        read_scan(path, "a")
    for target in ("../a.raw", str(elsewhere), f"LIST\n{elsewhere}"):
        path.write_text(header.replace("a.raw", target))
        with pytest.raises(RSAError, match="beside it"):
            read_scan(path, "a")


@pytest.mark.parametrize("name", ["a.nhdr", "a.mhd"])
def test_a_size_is_refused_from_the_header(tmp_path, name):
    path, *_ = write(tmp_path, name)
    path.write_text(path.read_text().replace("24 20 12", "8000 8000 8000"))
    with pytest.raises(RSAError, match="the limit is"):
        read_scan(path, "a")
