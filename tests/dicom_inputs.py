"""Small DICOM inputs that several test files share."""

import shutil
import warnings

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.uid import EnhancedMRImageStorage, generate_uid

import rsa
from rsa.data.dicom.headers import dataset_of
from rsa.data.scanner import write_series
from rsa.data.volumes import read_scan
from rsa.verbs import cli

OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, -0.15, 0.1) * [0.5, 0.8, 2], [10, -20, 30])
SAGITTAL = nib.affines.from_matvec(np.array([[0, 0, 2], [-0.5, 0, 0], [0, -0.8, 0]]), [1, 2, 3])


def small(case="ana", affine=OBLIQUE, seed=0):
    voxels = np.random.default_rng(seed).integers(0, 999, (40, 30, 6), np.int16)
    mask = np.zeros(voxels.shape, np.uint8)
    mask[5:25, 8:20, 1:4], mask[10:15, 11:14, 2], mask[30:34, 3:6, 2] = 1, 0, 1
    return rsa.Scan(case, voxels, affine), rsa.Scan(case, mask, affine)


def only(cohort):
    (scan,) = cohort.values()
    return scan


def cubic_mm(label):
    return label.voxels.sum() * abs(np.linalg.det(label.affine))


def enhanced(scan, folder):
    """One file with all the frames, out of order."""
    slices = [pydicom.dcmread(path) for path in write_series(scan, folder / "slices")]
    shutil.rmtree(folder / "slices")
    slices = slices[2:] + slices[:2]
    whole = slices[0]
    whole.PerFrameFunctionalGroupsSequence = [
        dataset_of(PlanePositionSequence=[dataset_of(ImagePositionPatient=one.ImagePositionPatient)]) for one in slices
    ]
    whole.SharedFunctionalGroupsSequence = [
        dataset_of(
            PlaneOrientationSequence=[dataset_of(ImageOrientationPatient=whole.ImageOrientationPatient)],
            PixelMeasuresSequence=[dataset_of(PixelSpacing=whole.PixelSpacing, SliceThickness=whole.SliceThickness)],
        )
    ]
    whole.PixelData, whole.NumberOfFrames = b"".join(one.PixelData for one in slices), len(slices)
    whole.SOPClassUID = whole.file_meta.MediaStorageSOPClassUID = EnhancedMRImageStorage
    del whole.ImagePositionPatient, whole.ImageOrientationPatient, whole.PixelSpacing, whole.SliceThickness
    whole.save_as(folder / "whole.dcm")
    return whole


def edit(path, **fields):
    """Change a file's fields. `...` removes one."""
    with warnings.catch_warnings(action="ignore"):
        dataset = pydicom.dcmread(path)
        for name, value in fields.items():
            if value is ...:
                delattr(dataset, name)
            else:
                setattr(dataset, name, value)
        dataset.save_as(path)


def others_seg(paths, frames, path, names=("Tumour",), kind="BINARY"):
    """A SEG as another program writes it, from (slice, row, column[, segment]) frames."""
    sources = [pydicom.dcmread(source) for source in paths]
    for source in sources:
        source.update(dict.fromkeys(["PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"], ""))
        source.update(dict.fromkeys(["StudyID", "StudyDate", "StudyTime"], ""))
    segments = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    with warnings.catch_warnings(action="ignore"):
        identity = generate_uid(entropy_srcs=["series"]), 9, generate_uid(entropy_srcs=[path.name]), 1
        hd.seg.Segmentation(sources, frames, kind, segments, *identity, "Acme", "Pen", "1", "1").save_as(path)
    return path


def converted(folder, capsys, *options, status=0, case="ana"):
    """Run `rsa convert` on `folder/in`. Returns one case's image and label, where they were written, and the log."""
    capsys.readouterr()
    shutil.rmtree(folder / "out", ignore_errors=True)
    assert cli.main(["convert", str(folder / "in"), "--out", str(folder / "out"), *options]) == status
    paths = [folder / "out" / part / f"{case}.nii.gz" for part in ("images", "labels")]
    return *(read_scan(path, case).voxels if path.exists() else None for path in paths), capsys.readouterr().err
