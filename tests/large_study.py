"""Write phantom scans of the real collection's size and number, for the timings in docs/speed.md.

python tests/large_study.py FOLDER [COHORT[=COUNT] ...]
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np

from rsa.data.phantom import full_size, patient

COHORTS = {
    "source": ("ceT1", (512, 512, 120), 176),
    "target": ("hrT2", (448, 448, 69), 176),
    "long": ("hrT2", (512, 512, 300), 5),
    "longest": ("hrT2", (512, 512, 2048), 1),
}
PATIENTS = 8


def head(name, sequence, shape):
    """A scan and its label. The phantom is short, so a healthy copy of it fills the slices above and below."""
    for scan, healthy in zip(patient(name, sequence), patient(name, sequence, sides=[]), strict=True):
        whole, count = full_size(healthy, shape), scan.voxels.shape[2]
        first = (shape[2] - count) // 2
        whole.voxels[..., first : first + count] = full_size(scan, (*shape[:2], count)).voxels
        yield whole


def write(folder, cohort, count):
    sequence, shape, _ = COHORTS[cohort]
    parts = ["images", "labels"] if cohort == "source" else ["images"]
    for first in range(min(PATIENTS, count)):
        for part, scan in zip(parts, head(f"{cohort}-{first}", sequence, shape), strict=False):
            (folder / cohort / part).mkdir(parents=True, exist_ok=True)
            for number in range(first, count, PATIENTS):
                shifted = np.roll(scan.voxels, number // PATIENTS, 0)  # so that no two are the same
                nib.save(nib.Nifti1Image(shifted, scan.affine), folder / cohort / part / f"{cohort}-{number:03}.nii")


if __name__ == "__main__":
    for argument in sys.argv[2:] or ["source", "target"]:
        name, _, count = argument.partition("=")
        write(Path(sys.argv[1]), name, int(count or COHORTS[name][2]))
