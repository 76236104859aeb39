"""What `train` finds out about its own models: the held-out score, the loss curves, and copying."""

import cv2
import pytest
import torch

import rsa
from rsa.core.device import generator
from rsa.core.store import Store
from rsa.data.augment import augment
from rsa.data.cohort import open_labelled
from rsa.data.phantom import patient
from rsa.data.slices import Example, Labelled, Slice
from rsa.data.source import read_source
from rsa.evidential import train_segmenter
from rsa.plus.held_out import split_patients
from rsa.profiles import load_settings
from rsa.report.adaptation import report_folder
from rsa.report.memorisation import COPY, likenesses

pytestmark = pytest.mark.slow

BRIEF = {"profile": "smoke", "segmenter_steps": 2, "generalist_steps": 2, "painter_steps": 2}


def cohort(patients, with_rare_class=()):
    slices = [Slice(torch.zeros(1, 2, 2), str(case), at, (1, 1, 1)) for case in range(patients) for at in range(2)]
    labels = [torch.tensor([True, int(plane.case) in with_rare_class]).view(2, 1, 1) for plane in slices]
    return Labelled(slices, [Example(plane.image, label) for plane, label in zip(slices, labels, strict=True)])


@pytest.mark.parametrize(("patients", "held"), [(2, 0), (9, 0), (10, 2), (35, 3), (176, 12)])
def test_whole_patients_are_held_out_where_some_can_be_spared(patients, held):
    taught, out = ({plane.case for plane in part.slices} for part in split_patients(cohort(patients), 0))
    assert len(out) == held and not taught & out and len(taught | out) == patients


def test_the_only_patient_with_a_class_is_never_held_out():
    chosen = [{plane.case for plane in split_patients(cohort(10, [3]), seed)[1].slices} for seed in range(40)]
    assert set().union(*chosen) == set("012456789")


def test_the_held_out_score_is_what_segment_gives_on_patients_that_the_generalist_never_saw(tmp_path, monkeypatch):
    pairs = [patient(f"p{number}", "ceT1") for number in range(10)]
    scans, labels = ({scan.case: scan for scan in part} for part in zip(*pairs, strict=True))
    seen, real = set(), rsa.methods.train_generalist

    def spy(source, *arguments):
        seen.update(plane.case for plane in source.slices)
        return real(source, *arguments)

    monkeypatch.setattr("rsa.methods.train_generalist", spy)
    plain = {"contrast_remapped": 0, "contrast_restyled": 0, "grid_pixel_mm": 1.4, "grid_window_pixels": 1024}
    bundle = rsa.train(scans, tmp_path / "out", labels=labels, method="source-only-plus", profile="smoke", **plain)
    held, report = sorted(set(scans) - seen), bundle.manifest.report
    scores = rsa.evaluate(rsa.segment(bundle, [scans[case] for case in held]), [labels[case] for case in held])
    assert report["held_out_patients"] == len(held) == 2
    assert report["held_out_dice"] == pytest.approx(scores.patient.dice, abs=6) and scores.patient.dice > 7


def test_the_report_has_curves_and_says_when_patients_are_too_few(plus_bundle):
    folder = report_folder(plus_bundle.folder)
    page = (folder / "report.md").read_text("utf-8")
    assert "too few source patients" in page and "drew no copy" in page and "source-0" not in page
    assert cv2.imread(str(folder / "losses.png")).shape[1] == 3 * 300, "a panel for each of three trainings"


def test_a_stored_training_keeps_its_loss_curve_apart_from_its_weights(tmp_path):
    settings, image = load_settings("smoke", segmenter_steps=3), torch.rand(1, 16, 16, generator=generator(0))
    arguments = [Example(image, image > 0.5)], (16, 16), settings.source_augment, settings.loss, settings.segmenter, 0
    first, second = Store(tmp_path), Store(tmp_path)
    states = [store(train_segmenter, *arguments) for store in (first, second)]
    assert len(first.curves["segmenter"]) == 3 and torch.equal(first.curves["segmenter"], second.curves["segmenter"])
    assert set(states[0]) == set(states[1]) == set(train_segmenter(*arguments))


def test_a_warped_source_slice_is_a_copy_and_another_patients_slice_is_not(study, tmp_path):
    settings = load_settings("cpu")
    grid, data, _ = read_source(*open_labelled(study / "source"), settings.grid, None, Store(tmp_path))
    own, other = data.examples[:28], data.examples[28:]
    drawn = (augment(part[4:24:2], grid.window, settings.source_augment, generator(0))[0] for part in (own, other))
    copies, strangers = (likenesses(images, [example.image for example in own]) for images in drawn)
    assert max(copies) > COPY > max(strangers)


STILL = {"rotation": 0, "scale": 1, "shift": 0, "elastic": 0, "gamma": 1, "mirror": False}


@pytest.mark.parametrize(("method", "part"), [("rsa-plus", "painter"), ("rsa", "translator")])
def test_an_overfitted_translator_is_not_written_without_force(tmp_path, method, part):
    scan, label = (rsa.Scan("one", whole.voxels[..., 14:15], whole.affine) for whole in patient("one", "ceT1"))
    still = {f"{group}_{name}": value for group in ("plus_augment", "source_augment") for name, value in STILL.items()}
    long = {"painter_steps": 200, "ddpm_steps": 250, "ddpm_learning_rate": 1e-2, "controlnet_steps": 1}
    settings = BRIEF | still | long | {"method": method, "ddpm_batch_size": 4, "painter_batch_size": 4}
    with pytest.raises(rsa.RSAError, match=f"the {part} draws copies"):
        rsa.train(scan, tmp_path / "out", labels=label, **settings)
    assert not (tmp_path / "out").exists()
    rsa.train(scan, tmp_path / "out", labels=label, force=True, **settings)
    assert f"The {part} copies" in (tmp_path / "out-report/report.md").read_text("utf-8")
