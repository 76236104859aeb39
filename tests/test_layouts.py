"""Public collections as they come, and `rsa check`."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from matplotlib.image import imread

import rsa
from rsa.data.cohort import labels_within, open_cohort
from rsa.data.labels import tumour
from rsa.profiles import load_settings
from rsa.verbs import cli

CLASSES = np.repeat(np.arange(5, dtype=np.uint8), [226, 2, 4, 8, 16]).reshape(16, 16, 1).repeat(2, axis=2)


@pytest.fixture
def bundle():
    """Any model will do here, so one that needs no training."""
    return Path(__file__).parent / "format1/bundles/source-only"


def build(folder, files):
    """A number is an image of that value, a list the channels of one, and a tuple a label with those classes."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            path.write_text(json.dumps(content), "utf-8-sig")
            continue
        voxels = (
            CLASSES * np.isin(CLASSES, content)
            if isinstance(content, tuple)
            else np.multiply.outer(CLASSES >= 0, content)
        )
        nib.save(nib.Nifti1Image(voxels.astype(np.float32), np.eye(4)), f"{path}.nii.gz")
    return folder


MASK = "sub-001/anat/sub-001_space-individual_desc-tumor_mask"
VS_SEG = {"t1_refT1": 1, "t2_refT2": 2, "seg_refT1": (1,), "seg_refT2": (2,)}
NNUNET = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"background": 0, "mass": [1, 2], "cochlea": 3}}
DECATHLON = {"modality": {"0": "FLAIR", "1": "T2w"}, "labels": {"0": "background", "1": "edema", "2": "enhancing"}}
# The files, the choices, and then the case id, the image's value and the tumour's classes that should come of them.
LAYOUTS = {
    "authors": ({"images/vs_gk_108-18": 1, "labels/vs_gk_108-18-msk": (1,)}, {}, "vs_gk_108-18", 1, [1]),
    "values": ({"images/a": [1, 2], "labels/a": (1, 2, 3)}, {"sequence": 1, "label": [1, 3]}, "a", 2, [1, 3]),
    "VS_Seg": ({f"vs_gk_1/vs_gk_{k}": v for k, v in VS_SEG.items()}, {"sequence": "t2"}, "vs_gk_1", 2, [2]),
    "VS_Seg registered": (
        {f"vs_gk_1/vs_gk_{k}": v for k, v in {"t1_refT1": 1, "t2_refT1": 2, "seg_refT1": (1,)}.items()},
        *({"sequence": "t2"}, "vs_gk_1", 2, [1]),
    ),
    "VS_Seg structures": (
        {f"vs_gk_1/vs_gk_{k}_refT1": v for k, v in {"t1": 1, "struc1_TV": (1,), "struc2_Cochlea": (2,)}.items()},
        *({}, "vs_gk_1", 1, [1]),
    ),
    "crossMoDA 2021": ({"crossmoda_1_ceT1": 1, "crossmoda_1_Label": (1, 2)}, {}, "crossmoda_1", 1, [1]),
    "crossMoDA 2022": (
        {"training_source/crossmoda2022_etz_0_ceT1": 1, "training_source/crossmoda2022_etz_0_Label": (1, 2)}
        | {"training_target/crossmoda2021_ldn_106_hrT2": 2},
        *({"sequence": "ceT1"}, "crossmoda2022_etz_0", 1, [1]),
    ),
    "crossMoDA 2023": (
        {"crossmoda2023_ukm_1_ceT1": 1, "crossmoda2023_ukm_1_Label": (1, 2, 3)},
        *({}, "crossmoda2023_ukm_1", 1, [1, 2]),
    ),
    "nnU-Net": (
        {"dataset.json": NNUNET, "imagesTr/x_01_0000": 1, "imagesTr/x_01_0001": 2, "labelsTr/x_01": (1, 2, 3)}
        | {"imagesTs/x_02_0000": 3, "imagesTs/x_02_0001": 4},
        *({"sequence": "T2", "label": "mass"}, "x_01", 2, [1, 2]),
    ),
    "Decathlon": (
        {"dataset.json": DECATHLON, "imagesTr/x_0001": [1, 2], "labelsTr/x_0001": (1, 2), "imagesTr/._x_0001": 9},
        *({"sequence": "t2", "label": "enhancing"}, "x_0001", 2, [2]),
    ),
    "BIDS of VS_Seg": (
        {"sub-001/anat/sub-001_T1w": 1, "sub-001/anat/sub-001_T2w": 2}
        | {f"derivatives/manual_segmentation_masks_of_T{n}w/{MASK}": (n,) for n in (1, 2)},
        *({"sequence": "T2w"}, "sub-001", 2, [2]),
    ),
    "BIDS": (
        {f"sub-a/ses-1/anat/sub-a_ses-1_{k}": v for k, v in {"run-1_T1w": 1, "ce-gad_run-1_T1w": 2}.items()}
        | {"derivatives/x/sub-a/ses-1/anat/sub-a_ses-1_run-1_desc-brain_mask": (1,)}
        | {"derivatives/x/sub-a/ses-1/anat/sub-a_ses-1_run-1_desc-preproc_T1w": 9}
        | {"derivatives/y/sub-a/ses-1/anat/sub-a_ses-1_ce-gad_run-1_label-lesion_mask": (3,)},
        *({"sequence": "gad"}, "sub-a_ses-1_run-1", 2, [3]),
    ),
    "BraTS 2021": (
        {f"B_01/B_01_{k}": v for k, v in {"t1": 1, "t1ce": 2, "flair": 3, "seg": (1, 2, 4)}.items()},
        *({"sequence": "t1", "label": "core"}, "B_01", 1, [1, 4]),
    ),
    "BraTS 2023": (
        {f"x/BraTS-GLI-00001-000-{k}": v for k, v in {"t1n": 1, "t1c": 2, "seg": (1, 2, 3)}.items()},
        *({"sequence": "t1c", "label": "whole"}, "BraTS-GLI-00001-000", 2, [1, 2, 3]),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_works_unconverted(bundle, tmp_path, name):
    files, choices, case, value, classes = LAYOUTS[name]
    folder, sequence = build(tmp_path / "in", files), choices.get("sequence")
    images, labels = open_cohort(folder, sequence=sequence), labels_within(folder, **choices)
    assert list(images) == list(labels) == [case] and (images[case].voxels == value).all()
    assert np.array_equal(labels[case].voxels > 0, np.isin(CLASSES, classes)) and tumour(labels[case]).any()
    assert not rsa.check(folder, **choices).problems
    rsa.segment(bundle, folder, tmp_path / "masks", sequence=sequence)
    assert list(rsa.evaluate(tmp_path / "masks", folder, **choices).cases) == [case]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("values", "", "--sequence, from 0 to 1"),
        ("values", "--sequence 0", "1, 2, 3; say which are tumour with --label"),
        ("authors", "--sequence t2", "no names such as 't2'"),
        ("authors", "--label tumour", "no names such as 'tumour'"),
        ("VS_Seg", "", "--sequence from t1_refT1, t2_refT2"),
        ("nnU-Net", "--sequence T1", "--label from cochlea, mass"),
        ("Decathlon", "--sequence T1", "--sequence from FLAIR, T2w"),
        ("BraTS 2021", "--sequence flair", "--label from core, enhancing"),
        ("BraTS 2023", "--sequence t1", "--sequence from t1c, t1n"),
        ("crossMoDA 2022", "--sequence hrT2", "no label for crossmoda2021_ldn_106"),
    ],
)
def test_a_choice_is_never_made_for_the_user(tmp_path, refusal, no_training, name, options, expected):
    folder = build(tmp_path / "in", LAYOUTS[name][0])
    assert expected in refusal("train", folder, "--out", tmp_path / "out", *options.split())


def test_a_layout_trains(tmp_path):
    folder = build(tmp_path / "in", LAYOUTS["BraTS 2021"][0])
    options = ["--sequence", "t1", "--label", "core", "2", "--method", "source-only", "--set", "segmenter_steps=1"]
    assert cli.main(["train", str(folder), "--out", str(tmp_path / "out"), "--profile", "smoke", *options]) == 0


def test_a_part_of_a_collection_can_be_named(tmp_path):
    nnunet, bids = (build(tmp_path / name, LAYOUTS[name][0]) for name in ("nnU-Net", "BIDS of VS_Seg"))
    assert open_cohort(nnunet / "imagesTs", sequence="T2")["x_02"].voxels.max() == 4
    assert open_cohort(nnunet / "labelsTr", "labels", label="cochlea")["x_01"].voxels.sum() == 16
    assert open_cohort(bids / "sub-001/anat/sub-001_T2w.nii.gz")["sub-001"].voxels.max() == 2
    assert tumour(open_cohort(bids / "derivatives", "labels", "T2w")["sub-001"]).sum() == 8
    assert open_cohort(bids / "derivatives/manual_segmentation_masks_of_T1w", "labels")["sub-001"].voxels.sum() == 4


def test_masks_written_inside_a_plain_folder_do_not_hide_its_scans(tmp_path):
    assert open_cohort(build(tmp_path, {"a": 5, "labels/a": (1,)}))["a"].voxels.max() == 5


def test_a_brain_mask_is_not_taken_for_a_tumour(tmp_path):
    folder = build(tmp_path, {name: each for name, each in LAYOUTS["BIDS"][0].items() if "lesion" not in name})
    with pytest.raises(rsa.RSAError, match="masks of brain"):
        labels_within(folder, "gad")


def test_a_label_scaled_by_its_header_is_binary(tmp_path):
    for classes, label in (((1,), ()), ((1, 2, 3), 1)):
        image = nib.Nifti1Image(CLASSES * np.isin(CLASSES, classes) * 1.0, np.eye(4), dtype=np.int16)
        nib.save(image, tmp_path / "a.nii")
        assert nib.load(tmp_path / "a.nii").dataobj.slope != 1
        assert tumour(open_cohort(tmp_path, "labels", label=label)["a"]).sum() == 4


def test_check_counts_every_oddity_and_lists_every_problem(study, tmp_path, capsys, monkeypatch):
    cohort = shutil.copytree(study / "source", tmp_path / "cohort")
    image, label = (nib.load(cohort / part / "source-00.nii.gz") for part in ("images", "labels"))
    odd = image.get_fdata()
    odd[3, 3, 3], odd[..., 0] = np.nan, 7
    for name, voxels, marks in (("odd $^^$", odd, 0 * label.get_fdata()), ("askew", odd + 1, label.get_fdata()[1:])):
        nib.save(nib.Nifti1Image(voxels, image.affine), cohort / "images" / f"{name}.nii")
        nib.save(nib.Nifti1Image(marks, image.affine), cohort / "labels" / f"{name}.nii")
    (cohort / "images" / "cut.nii.gz").write_bytes(b"\x1f\x8b")
    shutil.copy(cohort / "images/source-01.nii.gz", cohort / "images/again.nii.gz")
    monkeypatch.chdir(tmp_path)
    assert cli.main(["check", "cohort"]) == 1
    text = capsys.readouterr().out
    assert "scans: 6, with 140 axial slices" in text and "slices: 28, of 1.5 mm" in text
    assert all(
        each in text for each in ("2 with NaN", "2 with constant", "1 with an empty label", "2 with the same image")
    )
    assert text.count("problem: ") == 3 and all(each in text for each in ("different grids", "cut.nii", "for again"))
    assert (imread("rsa-work/check.png")[..., :3] * 255).round().reshape(-1, 3).tolist().count([255, 140, 0]) > 20


def test_a_patient_in_both_the_training_and_the_test_cohort_is_reported(study, tmp_path):
    assert not rsa.check(study).problems
    one, other = (build(tmp_path / str(number), {f"vs_gk_108-{number}": number}) for number in (18, 19))
    assert "VS-SEG-108" in rsa.check(one, [other]).problems[0]
    copy = shutil.copytree(study, tmp_path / "study")
    for part in ("images", "labels"):
        turned = nib.load(copy / f"source/{part}/source-00.nii.gz").as_reoriented([[1, -1], [0, 1], [2, 1]])
        nib.save(turned, copy / f"test/{part}/new.nii")
    assert rsa.check(copy).problems == ["in both study/source and study/test: source-00 (as new)"]


@pytest.mark.parametrize(
    ("shape", "sizes", "expected"),
    [
        ((16, 16, 9000), (1, 1, 1), "a side"),
        ((16, 16, 8000), (60, 60, 1), "model's grid"),
        ((16, 16, 9), (1, 1, 1e-4), "apart"),
    ],
)
def test_a_small_file_cannot_ask_for_endless_work(bundle, shape, sizes, expected):
    with pytest.raises(rsa.RSAError, match=expected):
        rsa.segment(bundle, {"a": nib.Nifti1Image(np.zeros(shape, np.uint8), np.diag([*sizes, 1]))})


def test_settings_as_people_save_them_are_the_same_settings(tmp_path, monkeypatch):
    expected, text = load_settings("cpu"), (Path(rsa.__file__).parents[1] / "settings.ini").read_text()
    text = text.replace("grid_pixel_mm = 1.4", "Grid_Pixel_mm=1.4  # mine, 50% ; é").replace("[cpu]", "[cpu] ; ours")
    (tmp_path / "settings.ini").write_text(text, "utf-8-sig", newline="\r\n")
    monkeypatch.setattr("rsa.core.settings.SETTINGS_FILE", str(tmp_path / "settings.ini"))
    assert load_settings("cpu") == expected


def test_the_authors_slices_work_unconverted(real_data, bundle):
    scores = rsa.evaluate(rsa.segment(bundle, real_data / "vs-slices"), real_data / "vs-slices")
    assert list(scores.cases) == ["demo_0", "demo_1", "demo_2"] and scores.slice.count == 3
