"""Write phantom scans of the real collection's size and number, for the timings in docs/speed.md.

python tests/large_study.py FOLDER [COHORT ...]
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


def write(folder, cohort):
    sequence, shape, count = COHORTS[cohort]
    for first in range(min(PATIENTS, count)):
        image, label = patient(f"{cohort}-{first}", sequence)
        for part, scan in {"images": image, "labels": label}.items() if cohort == "source" else [("images", image)]:
            scan = full_size(scan, shape)
            (folder / cohort / part).mkdir(parents=True, exist_ok=True)
            for number in range(first, count, PATIENTS):
                shifted = np.roll(scan.voxels, number // PATIENTS, 0)  # so that no two are the same
                nib.save(nib.Nifti1Image(shifted, scan.affine), folder / cohort / part / f"{cohort}-{number:03}.nii")


if __name__ == "__main__":
    for name in sys.argv[2:] or ["source", "target"]:
        write(Path(sys.argv[1]), name)
