"""`--label` and `--classes`: what they choose from labels of every kind, and the scores that follow."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.metrics import compute_average_surface_distance, compute_dice, compute_hausdorff_distance
from scipy import ndimage

import rsa
from rsa.data.classes import TUMOUR, Class
from rsa.data.cohort import open_cohort, open_labels
from rsa.verbs import cli

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:monai")


def save(path, values):
    """A label whose first row holds these values."""
    voxels = np.zeros((16, 16, 2), np.float32)
    voxels[: len(values), 0, 0] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), path)
    return path


def row(labels, case, length):
    return labels[case].voxels[:length, 0, 0].tolist()


@pytest.mark.parametrize(
    ("classes", "expected", "values"),
    [
        ("all", {"class 1": (1,), "class 2": (2,), "class 600": (600,)}, [1, 2, 600]),
        ("tumour=1+2 cochlea=600", {"tumour": (1, 2), "cochlea": (600,)}, [1, 1, 600]),
        ("tumour = 1 + 2, left ear=600", {"tumour": (1, 2), "left ear": (600,)}, [1, 1, 600]),
        (["right kidney=600+1", 2], {"right kidney": (600, 1), "class 2": (2,)}, [600, 2, 600]),
        ("cochlea=2", {"cochlea": (2,)}, [0, 2, 0]),
        ((Class("a", (2,)), Class("absent", (9,))), {"a": (2,), "absent": (9,)}, [0, 2, 0]),
    ],
)
def test_classes_name_and_join_values(tmp_path, classes, expected, values):
    save(tmp_path / "a.nii", [1])
    save(tmp_path / "b.nii", [1, 2, 600])
    labels = open_cohort(tmp_path, "labels", classes=classes)
    assert list(labels.classes) == list(expected.items()) and row(labels, "b", 3) == values


def test_one_structure_is_the_tumour(tmp_path):
    save(tmp_path / "a.nii", [0, 255])
    for label in ((), 255):
        labels = open_labels(tmp_path, None, label, None)
        assert labels.classes == TUMOUR and row(labels, "a", 2) == [0, 1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--classes a=1+2 b=2", "a and b overlap"),
        ("--classes a=1 A=2", "two classes are called"),
        ("--classes a=1 b=99", "has the value 99"),
        ("--label 99", "has the value 99"),
        ("--label 0", "0 is the background"),
        ("--classes a=0", "0 is the background"),
        ("--classes all", "at most 64"),
        ("--classes all a=1", "by itself"),
        ("--classes a=", "cannot understand"),
        ("--classes =1", "cannot understand"),
        ("--classes a=1=2", "cannot understand"),
        ("--classes a=1.5", "no names such as '1.5'"),
        ("--classes cochlea", "no names such as 'cochlea'"),
        ("--classes all --label 1", "not both"),
        ("", "--classes"),
    ],
)
def test_a_faulty_choice_is_named(tmp_path, refusal, options, expected):
    save(tmp_path / "masks/a.nii", [1])
    path = save(tmp_path / "labels/a.nii", [])
    nib.save(nib.Nifti1Image(np.arange(512, dtype=np.int16).reshape(16, 16, 2) % 70, np.eye(4)), path)
    assert expected in refusal("evaluate", tmp_path / "masks", tmp_path / "labels", *options.split())


def test_an_interpolated_label_is_not_rounded_into_another_class(tmp_path):
    with pytest.raises(rsa.RSAError, match="no whole number"):
        open_cohort(save(tmp_path / "a.nii", [0, 1.5, 3]), "labels", label=3)["a"]


def test_a_layout_or_a_dataset_json_names_the_classes(tmp_path):
    save(tmp_path / "moda/crossmoda2023_ukm_1_Label.nii", [1, 2, 3])
    names = {"all": ["tumour 1", "tumour 2", "cochlea"], ("tumour", "ear=cochlea"): ["tumour", "ear"]}
    for classes, expected in names.items():
        assert [name for name, _ in open_cohort(tmp_path / "moda", "labels", classes=classes).classes] == expected
    save(tmp_path / "own/labels/a.nii", [1, 2])
    (tmp_path / "own/dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "spleen": "2"}}))
    for folder in ("own", "own/labels"):
        assert open_cohort(tmp_path / folder, "labels", classes="all").classes == (("liver", (1,)), ("spleen", (2,)))


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        ("crossmoda_1_Label", {}),
        ("crossmoda2023_ukm_1_Label", {"classes": "all"}),
        ("BraTS-GLI-00001-000-seg", {"label": "whole"}),
        ("b/b_seg", {"label": "enhancing"}),
        ("labelsTr/a", {}),
    ],
)
def test_a_value_outside_the_scheme_is_never_background(tmp_path, name, choice):
    save(tmp_path / f"{name}.nii", [1, 2, 3, 4])
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T2"}, "labels": {"lesion": 1}}))
    labels = open_cohort(tmp_path, "labels", **choice)
    with pytest.raises(rsa.RSAError, match="but its layout has only"):
        list(labels.values())


def test_paediatric_brats_is_whole_or_by_value(tmp_path):
    save(tmp_path / "BraTS-PED-00001-000-seg.nii", [1, 2, 3, 4])
    assert row(open_cohort(tmp_path, "labels", label="whole"), "BraTS-PED-00001-000", 4) == [1, 1, 1, 1]
    assert row(open_cohort(tmp_path, "labels", label=1), "BraTS-PED-00001-000", 4) == [1, 0, 0, 0]
    with pytest.raises(rsa.RSAError, match="enhancing"):
        open_cohort(tmp_path, "labels", label="enhancing")


def save_segments(path, layers, segments):
    """A file with the header that 3D Slicer writes. Each layer is a row of voxels."""
    voxels, layered = np.array(layers, np.uint8), len(layers) > 1
    lines = [
        *("NRRD0004", "type: unsigned char", f"dimension: {3 + layered}", "space: left-posterior-superior"),
        f"sizes: {f'{len(layers)} ' if layered else ''}{voxels.shape[1]} 1 1",
        f"space directions: {'none ' if layered else ''}(-1,0,0) (0,-1,0) (0,0,1)",
        f"kinds: {'list ' if layered else ''}domain domain domain",
        *("encoding: raw", "space origin: (0,0,0)"),
    ]
    for number, (name, *place) in enumerate(segments):
        fields = {"Name": name, "Tags": "Segmentation.Status:inprogress|"} | dict(
            zip(("Layer", "LabelValue"), place, strict=False)
        )
        lines += [f"Segment{number}_{key}:={value}" for key, value in fields.items()]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + voxels.T.tobytes())


def test_slicer_segments_go_by_name_whatever_their_order_or_layer(tmp_path):
    save_segments(tmp_path / "a.seg.nrrd", [[1, 2, 0]], [("Tumor", 0, 1), ("Cóclea", 0, 2)])
    save_segments(tmp_path / "b.seg.nrrd", [[2, 1, 0]], [("cóclea", 0, 1), ("tumor", 0, 2)])
    save_segments(tmp_path / "c.seg.nrrd", [[0, 1, 0], [1, 0, 0]], [("Cóclea", 0, 1), ("Tumor", 1, 1)])
    save_segments(tmp_path / "old.nrrd", [[1, 0, 0], [0, 1, 0]], [("Tumor",), ("Cóclea",)])
    choices = [({}, [1, 0, 0]), ({"label": "cóclea"}, [0, 1, 0]), ({"classes": "t=tumor c=Cóclea"}, [1, 2, 0])]
    for choice, expected in [*choices, ({"classes": "all"}, [2, 1, 0])]:
        labels = open_cohort(tmp_path, "labels", **choice)
        assert [row(labels, case, 3) for case in labels] == [expected] * 4
    for label, expected in (("1", "not the same structure"), ("liver", "from 'Cóclea', 'Tumor'")):
        with pytest.raises(rsa.RSAError, match=expected):
            open_cohort(tmp_path, "labels", label=label)


def test_slicer_segments_keep_their_values_and_the_smaller_keeps_what_two_share(tmp_path, capsys):
    save_segments(tmp_path / "a.seg.nrrd", [[5, 5, 0], [0, 7, 7]], [("oedema", 0, 5), ("core", 1, 7)])
    assert row(open_cohort(tmp_path, "labels", classes="whole=oedema+7"), "a", 3) == [5, 5, 5]
    with pytest.raises(rsa.RSAError, match="cannot tell"):
        open_cohort(tmp_path, "labels")["a"]
    save_segments(tmp_path / "a.seg.nrrd", [[5, 5, 5], [0, 7, 0]], [("oedema", 0, 5), ("core", 1, 7)])
    assert row(open_cohort(tmp_path, "labels", classes="all"), "a", 3) == [5, 7, 5]
    assert "overlap in 1 voxels" in capsys.readouterr().err


def test_bids_masks_are_classes(tmp_path):
    for name, values in (("tumor", [1, 0]), ("cochlea", [0, 1])):
        save(tmp_path / f"derivatives/x/sub-1/anat/sub-1_desc-{name}_mask.nii", values)
    labels = open_cohort(tmp_path, "labels", classes=["tumor", "cochlea"])
    assert labels.classes == (("tumor", (1,)), ("cochlea", (2,))) and row(labels, "sub-1", 2) == [1, 2]


def test_a_channel_of_a_nrrd_file_is_chosen_by_number(tmp_path):
    voxels = np.random.default_rng(0).random((3, 4, 5, 2), np.float32)
    sitk.WriteImage(sitk.GetImageFromArray(voxels, isVector=True), tmp_path / "a.nrrd")
    sitk.WriteImage(sitk.GetImageFromArray(np.moveaxis(voxels, 3, 0), isVector=False), tmp_path / "b.mha")
    assert all(np.array_equal(scan.voxels, voxels[..., 1].T) for scan in open_cohort(tmp_path, sequence=1).values())


def regions(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(4, 30, 26, 8)), (0, 2, 2, 1))
    return noise.argmax(0).astype(np.uint8)


def test_scores_by_class_agree_with_monai():
    affine, theirs = np.diag([0.4, 0.6, 2, 1]), []
    masks, labels = ([rsa.Scan(f"p{n}", regions(n + start), affine) for n in range(2)] for start in (0, 10))
    scores = rsa.evaluate(masks, labels, classes="all")
    for mask, label in zip(masks, labels, strict=True):
        p, y = (torch.from_numpy(np.stack([scan.voxels == n for n in range(4)]))[None] for scan in (mask, label))
        options = {"include_background": False, "spacing": [0.4, 0.6, 2.0]}
        assd = sum(compute_average_surface_distance(*pair, **options) for pair in ((p, y), (y, p))) / 2
        hd95 = compute_hausdorff_distance(p, y, percentile=95, **options)
        theirs.append(torch.cat([100 * compute_dice(p, y, include_background=False), assd, hd95]).numpy().T)
    ours = [[scores.classes[f"class {n}"].cases[case][:3] for n in (1, 2, 3)] for case in ("p0", "p1")]
    assert np.allclose(ours, theirs, rtol=1e-4)
    assert np.allclose([scores.patient.dice, scores.patient.assd, scores.patient.hd95], np.mean(theirs, (0, 1)))
    assert np.allclose(scores.cases["p1"][:3], np.mean(theirs[1], 0))


def test_masks_of_a_joined_class_score_rightly(tmp_path, capsys):
    masks, labels = save(tmp_path / "m/a.nii", [2, 2, 3]).parent, save(tmp_path / "l/a.nii", [1, 2, 3, 3]).parent
    assert cli.main(["evaluate", str(masks), str(labels), "--classes", "a|b=2+1", "ear=3", "--json"]) == 0
    by_class = json.loads(capsys.readouterr().out)["classes"]
    assert by_class["a|b"]["patient"]["dice"] == 100 and by_class["ear"]["cases"]["a"]["dice"] == pytest.approx(200 / 3)
    scores = rsa.evaluate(masks, labels, classes="a|b=2+1 ear=3")
    assert ["patient", "ear", "66.67"] in [line.split()[:3] for line in str(scores).splitlines()]
    assert r"| patient | a\|b | 100.00 |" in scores._repr_markdown_()
    assert rsa.evaluate(masks, labels, label=[1, 2]).patient.dice == 100 and "value 3" in capsys.readouterr().err
    one = rsa.evaluate(save(tmp_path / "one/a.nii", [0, 0, 1, 1]), labels, label=3)
    assert one.patient.dice == 100 and "class" not in str(one) and list(one.as_dict()) == ["slice", "patient", "cases"]


def test_masks_bring_their_classes_and_are_matched_by_name(tmp_path):
    masks, labels = save(tmp_path / "m/a.nii", [2, 1]).parent, save(tmp_path / "l/a.nii", [2, 1]).parent
    (masks / ".rsa-masks.jsonl").touch()
    (masks / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "ear": [1], "mass": [2, 5]}}))
    assert {name: own.patient.dice for name, own in rsa.evaluate(masks, labels).classes.items()} == {
        "ear": 100,
        "mass": 100,
    }
    assert rsa.evaluate(masks, save(tmp_path / "other/a.nii", [7, 8]), classes="mass=7 ear=8").patient.dice == 100


def test_cohorts_that_were_opened_with_a_choice_keep_it(tmp_path):
    masks, labels = save(tmp_path / "m/a.nii", [1, 2]), save(tmp_path / "l/a.nii", [1, 2])
    assert rsa.evaluate(masks, open_cohort(labels, "labels", classes="all")).classes["class 2"].patient.dice == 100
    assert rsa.evaluate(open_cohort(masks, "labels", label=2), labels, label=2).patient.dice == 100
    assert rsa.evaluate(open_cohort(masks, "labels", label=1), labels, label=2).patient.dice == 0


def test_check_counts_each_class(tmp_path):
    for case, values in (("a", [1, 2]), ("b", [1, 1])):
        save(tmp_path / f"images/{case}.nii", values)
        save(tmp_path / f"labels/{case}.nii", values)
    text = str(rsa.check(tmp_path, classes="tumour=1 cochlea=2"))
    assert "tumour (1, orange): in 2 scans and 2 slices" in text and "cochlea (2, blue): in 1 scans" in text
