"""A study that a file describes, and the summary of several."""

import csv
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import rsa
from rsa.core.files import files_under
from rsa.paper.experiment import open_experiment
from rsa.paper.study_file import StudyPlan, split

SHIPPED = Path(__file__).parents[1] / "nbs/experiments/studies"


def save(path, labels=None, grey=0):
    """A small scan whose first voxel tells its sequence, or a label with these values."""
    voxels = np.zeros((24, 24, 3), np.int16)
    for number, value in enumerate(labels or [100]):
        voxels[2 + 5 * number : 7 + 5 * number, 6:18] = value
    voxels[0, 0, 0] = grey
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.diag([3.0, 3, 8, 1])), path.with_name(f"{path.name}.nii.gz"))


def opened(file, **more):
    return open_experiment(file, file.with_name("results"), "smoke", overwrite=True, **more).study


def cohorts(study):
    return study.source_cohort, study.target, study.scored


@pytest.fixture
def brats(tmp_path):
    for patient, visit in [*((number, 0) for number in range(10)), (3, 1)]:
        case = f"BraTS-GLI-{patient:05}-{visit:03}"
        save(tmp_path / "brats" / case / f"{case}-seg", [1, 2, 3])
        for grey, sequence in enumerate(("t1n", "t1c", "t2w", "t2f")):
            save(tmp_path / "brats" / case / f"{case}-{sequence}", grey=grey)
    return Path(shutil.copy(SHIPPED / "brats.toml", tmp_path))


def test_ten_brats_patients_become_a_study_with_nothing_copied(brats):
    before = files_under(brats.with_name("brats"))
    study = opened(brats)
    patients = [{case[:-4] for case in cohort.images} for cohort in cohorts(study)]
    assert list(map(len, patients)) == [4, 4, 2] and len(set().union(*patients)) == 10
    assert sum(len(cohort.images) for cohort in cohorts(study)) == 11
    assert [{scan.voxels[0, 0, 0] for scan in cohort.images.values()} for cohort in cohorts(study)] == [{3}, {2}, {2}]
    assert all(study.scored.truth(case)[1].sum() == 15 * 12 * 3 for case in study.scored.images), "the whole tumour"
    assert files_under(brats.with_name("brats")) == before and not list(brats.parent.glob("rsa-work/**/*.nii.gz"))
    assert opened(brats, classes=["core=1+3", "oedema=2"]).class_names() == ["core", "oedema"]


@pytest.mark.parametrize(
    ("name", "folders", "sizes"),
    [
        ("slaug-heart", ["cardiac/processed/bSSFP", "cardiac/processed/LGE"], [9, 6, 5]),
        ("slaug-abdomen", ["abdominal/SABSCT/processed", "abdominal/CHAOST2/processed"], [20, 12, 8]),
    ],
)
def test_slaugs_folders_become_a_study(name, folders, sizes, tmp_path):
    for folder in folders:
        for number in range(20):
            save(tmp_path / folder / f"image_{number}")
            save(tmp_path / folder / f"label_{number}", [1, 2, 3, 4])
    study = opened(Path(shutil.copy(SHIPPED / f"{name}.toml", tmp_path)))
    assert [len(cohort.images) for cohort in cohorts(study)] == sizes and study.scored.is_marked()


def test_crossmoda_becomes_a_study_once_there_are_labels_to_score(tmp_path):
    home, file = tmp_path / "crossmoda", Path(shutil.copy(SHIPPED / "crossmoda.toml", tmp_path))
    for name in (
        "source_training/crossmoda_1_ceT1",
        "target_training/crossmoda_2_hrT2",
        "target_validation/crossmoda_3_hrT2",
    ):
        save(home / name)
    save(home / "source_training/crossmoda_1_Label", [1, 2])
    with pytest.raises(rsa.RSAError, match="target_validation has no labels"):
        opened(file)
    save(home / "target_validation/crossmoda_3_Label", [1, 2])
    assert opened(file).class_names() == ["tumour", "cochlea"]


def test_a_split_follows_its_seed_and_not_the_order_of_the_files():
    cohort, cases = {"folder": "a", "share": 0.5}, [f"p{number}" for number in range(30)]
    plans = [StudyPlan(name="s", source=cohort, target=cohort, seed=seed) for seed in (0, 1)]
    first, other = (split(plan, {"source": cases, "target": cases}) for plan in plans)
    assert first == split(plans[0], {"source": cases[::-1], "target": set(cases)}) != other
    assert not first["source"] & first["target"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("share = 0.2", "share = 0.3", "add up to over 1"),
        ("share = 0.2", "share = 0.01", "leaves test none"),
        ("share = 0.2", "", "in both target/ and test/"),
        ("share = 0.2", "shares = 0.2", "test.shares"),
        ('"t2f"', '"flair"', "t1c, t1n, t2f, t2w"),
        ("[source]", "[source", "which is TOML"),
        ('folder = "brats"', 'folder = "gone"', "does not exist"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(brats, old, new, cause, refusal, no_training):
    brats.write_text(brats.read_text().replace(old, new))
    assert cause in refusal("reproduce", brats, "--out", brats.with_name("results"), "--profile", "smoke")
    assert not brats.with_name("results").exists()


def test_results_do_not_go_among_the_scans_that_a_file_names(brats, refusal):
    assert "part of the input" in refusal("reproduce", brats, "--out", brats.with_name("brats") / "results")


@pytest.mark.slow
def test_several_studies_get_a_summary_with_the_published_figures_marked(brats, study, tmp_path):
    brats.write_text(brats.read_text() + "[published]\nTheirs = 61.5\n")
    out = rsa.reproduce([brats, study], tmp_path / "both", profile="smoke", methods="bn", segmenter_steps=20)

    def rows(name):
        return list(csv.DictReader((out / name).read_text("utf-8").splitlines()))

    summary = {row["method"]: row for row in rows("summary.csv")}
    for name in ("brats", study.name):
        assert float(summary["bn"][f"{name}_dice"]) == pytest.approx(
            float(rows(f"{name}/table1.csv")[-1]["patient_dice"]), 1e-4
        )
    assert summary["Theirs (published, other splits)"]["brats_dice"] == "61.5"
    assert rows("cases.csv") == rows("brats/cases.csv") + rows(f"{study.name}/cases.csv")
    assert (out / "summary.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(rsa.RSAError, match="two studies are called brats"):
        rsa.reproduce([brats, brats], tmp_path / "twice", profile="smoke")
