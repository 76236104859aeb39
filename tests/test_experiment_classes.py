"""The tables and figures of a study with several classes: the phantom's tumour and its cochlea."""

import csv
import json
import math
import shutil

import matplotlib.pyplot as plt
import nibabel as nib
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex

import rsa
from rsa.approximation import Approximation
from rsa.data.slices import Example, Slice
from rsa.methods import METHODS
from rsa.paper.ablation import ablate, label_scores
from rsa.paper.comparison import compare, usual_methods
from rsa.paper.experiment import open_experiment
from rsa.paper.figures import draw_overview, draw_results
from rsa.paper.parts import ablate_parts, rank_agreement
from rsa.paper.scoring import score_cohort, summarise_cases
from rsa.plots import CLASS_COLOURS

pytestmark = pytest.mark.slow

ODD_NAME = "@inner_ear 50%|$x"
CLASSES = ["tumour=1", f"{ODD_NAME}=2"]
TRAINING = {f"{part}_steps": 2 for part in ("ddpm", "controlnet", "painter")} | {"generalist_steps": 20}
ADAPTING = {f"{stage}_steps": 1 for stage in ("finetune", "student", "student_scan", "stream", "inversion", "fsm")}


@pytest.fixture(scope="module")
def two_classes(tmp_path_factory):
    return rsa.make_phantom(tmp_path_factory.mktemp("classes") / "study", patients=1, cochlea=True)


@pytest.fixture
def opened(two_classes):
    def open_it(folder=two_classes, classes=CLASSES, **more):
        out = two_classes.with_name("trial")
        return open_experiment(folder, out, "smoke", overwrite=True, classes=classes, **TRAINING, **ADAPTING, **more)

    yield open_it
    plt.close("all")


@pytest.fixture(scope="module")
def results(two_classes):
    out = two_classes.with_name("results")
    return rsa.reproduce(two_classes, out, profile="smoke", only="table1", classes=CLASSES, **TRAINING, **ADAPTING)


def lines(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def test_table1_has_each_class_for_every_method_and_their_mean(results):
    rows = lines(results / "table1.csv")
    assert {row["method"] for row in rows} == {METHODS[name].title for name in usual_methods()} | {"Target-only"}
    for row in rows:
        by_class = float(row["tumour_patient_dice"]), float(row[f"'{ODD_NAME}_patient_dice"])
        assert float(row["patient_dice"]) == pytest.approx(sum(by_class) / 2, 1e-4)
    assert "means over the classes" in (results / "claims.md").read_text("utf-8")


def test_the_name_of_a_class_stays_text(results):
    assert r"Patient Dice, @inner\_ear 50%\|\$x (%)" in (results / "table1.md").read_text("utf-8")
    assert r"Patient Dice, @inner\_ear 50\%$|$\$x (\%)" in (results / "table1.tex").read_text("utf-8")


def test_a_row_is_what_the_verbs_give_for_each_class(two_classes, opened, tmp_path):
    copy = shutil.copytree(two_classes, tmp_path / "study")
    shutil.rmtree(copy / "test")
    shutil.copytree(copy / "source", copy / "test")  # which an unadapted model does well on
    out = two_classes.with_name("bundle")
    bundle = rsa.train(copy / "source", out, method="source-only", profile="smoke", classes=CLASSES)
    masks = rsa.segment(bundle, copy / "test")
    scores, row = rsa.evaluate(masks, copy / "test", classes=CLASSES), compare(opened(copy), ["bn"]).rows[0]
    assert [row["dice"].mean, row["patient_dice"].mean] == pytest.approx([scores.slice.dice, scores.patient.dice])
    (mask,) = masks.values()
    truth = nib.load(copy / "test" / "labels" / "source-00.nii.gz").get_fdata()
    for name, value in (("tumour", 1), (ODD_NAME, 2)):
        found, true = mask.voxels == value, truth == value
        assert row[f"{name}_patient_dice"].mean == pytest.approx(
            200 * (found & true).sum() / (found.sum() + true.sum())
        )
    assert row["tumour_patient_dice"].mean > 30


def test_swapped_classes_score_nothing(opened):
    experiment = opened()
    study, protocol = experiment.study, experiment.settings.protocol
    truths = [example.label.float() for example in study.scored.examples]
    assert min(score_cohort(study, truths, protocol).class_dice) > 30
    assert max(score_cohort(study, [truth.flip(0) for truth in truths], protocol).class_dice) < 3


def test_one_named_class_keeps_the_columns_of_one_tumour(opened):
    experiment = opened(classes="both=1+2", segmenter_steps=1)
    table = compare(experiment, ["bn"])
    assert [column.key for column in table.columns if "patient_dice" in column.key] == ["patient_dice"]
    assert "slices with both" in table.notes[0]


def test_the_protocol_keeps_a_slice_for_any_one_class(two_classes, opened):
    label = nib.load(two_classes / "test" / "labels" / "test-00.nii.gz").get_fdata()
    expected = [k for k in range(label.shape[2]) if max((label[..., k] == value).sum() for value in (1, 2)) > 5]
    experiment = opened(protocol_tumour_pixels=5, segmenter_steps=1)
    assert [slice_.position for slice_ in experiment.study.scored.slices] == expected
    assert "tumour_slice_dice" in compare(experiment, ["bn"]).rows[0]


def test_quality_weighs_the_classes_alike():
    def masks(*rows):
        return torch.tensor(rows).bool()[:, None]

    truths = [Example(None, masks([1, 1, 1, 0], [0, 0, 0, 1])), Example(None, masks([1, 1, 1, 0], [0, 0, 0, 0]))]
    best = Approximation(None, masks([1, 1, 1, 0], [0, 0, 0, 0]), 0, 0, 0)
    target = [Slice(None, case, 0, (1, 1, 1)) for case in "ab"]
    assert summarise_cases(label_scores({0: best, 1: best}, target, truths, ["one", "two"])).slice.dice == 50


def test_the_other_tables_follow(results, opened):
    experiment = opened(ablation_retrain=False, ablation_n_values=[2])
    assert not math.isnan(ablate(experiment, "n").rows[0]["dice"].mean)
    assert all(f"{ODD_NAME}_patient_dice" in row for row in ablate_parts(experiment).rows)
    assert "Over 1 patients" in rank_agreement(experiment).notes[0]


@pytest.mark.parametrize("draw", [draw_overview, lambda experiment: draw_results(experiment, ["source-only"])])
def test_a_figure_outlines_each_class_in_the_colour_of_its_key(draw, results, opened):
    draw(opened())
    figure = plt.gcf()
    figure.canvas.draw()
    panels = [*figure.axes, *figure.axes[0].child_axes]
    drawn = {to_hex(outline.get_edgecolor()[0]) for panel in panels for outline in panel.collections}
    assert drawn == set(map(to_hex, CLASS_COLOURS[:2]))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["tumour", ODD_NAME]


def test_the_phantom_gains_its_cochlea_when_classes_are_asked_for(opened):
    assert opened(None, "all", protocol_phantom_patients=1).study.class_names() == ["tumour", "cochlea"]


def relabel(study, cohort, old, new):
    for path in (study / cohort / "labels").glob("*.nii.gz"):
        image = nib.load(path)
        voxels = np.asarray(image.dataobj)
        nib.save(nib.Nifti1Image(np.where(voxels == old, new, voxels).astype(np.uint8), image.affine), path)


def test_the_source_decides_the_classes(two_classes, opened, tmp_path, capsys):
    copy = shutil.copytree(two_classes, tmp_path / "study", ignore=shutil.ignore_patterns("dataset.json"))
    relabel(copy, "test", 2, 3)
    experiment = opened(copy, "all")
    assert [structure.values for structure in experiment.study.classes] == [(1,), (2,)]
    assert "Not used, as test/ has them and source/ does not: the labels of class 3." in capsys.readouterr().err
    truths = [example.label.float() for example in experiment.study.scored.examples]
    scores = score_cohort(experiment.study, truths, experiment.settings.protocol)
    assert scores.patient.dice == scores.class_dice[0] and math.isnan(scores.class_dice[1])


def test_cohorts_that_number_their_classes_differently_are_refused(two_classes, opened, tmp_path):
    copy = shutil.copytree(two_classes, tmp_path / "study")
    (copy / "test" / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "cochlea": 1, "tumour": 2}}))
    with pytest.raises(rsa.RSAError, match="one numbering"):
        opened(copy, "all")
