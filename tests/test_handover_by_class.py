"""With several classes, all that is handed over is by class and uses its name."""

import csv
import json
from dataclasses import replace

import highdicom as hd
import numpy as np
import pytest
import torch

import rsa
from rsa.contract import Prediction
from rsa.data.phantom import patient
from rsa.data.scanner import write_series
from rsa.methods import METHODS
from rsa.verbs import cli

NAMES = ["<b>VS", "cochlea"]
VALUES = [1, 2]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("classes")
    rsa.make_phantom(home / "study", patients=1, cochlea=True)
    command = ["train", home / "study/source", "--out", home / "source", "--profile", "smoke"]
    command += ["--classes", "<b>VS=1", "cochlea=2"]
    for part in ("segmenter", "generalist", "painter"):
        command += ["--set", f"{part}_steps=1"]
    assert cli.main(list(map(str, command))) == 0
    return home


def test_adapt_carries_the_classes_and_facts_on_and_reports_each_class(home):
    source = rsa.Bundle.open(home / "source")
    adapted = rsa.adapt(source, home / "study/target", home / "adapted", mode="batch", masks=home / "online")
    assert [structure["name"] for structure in adapted.manifest.classes] == NAMES
    assert adapted.manifest.facts == source.manifest.facts and len(source.manifest.facts) == 2
    assert [row["class"] for row in read_csv(home / "adapted-report/agreement.csv")] == NAMES
    assert "<b>" not in (home / "adapted-report/report.md").read_text("utf-8")
    labels = json.loads((home / "online/dataset.json").read_text())["labels"]
    assert labels == {"background": 0, "<b>VS": [1], "cochlea": [2]}


def test_a_class_too_small_for_the_grid_is_refused(tmp_path, no_training):
    scan, label = patient("ana", "ceT1")
    label.voxels[3, 3, 3] = 2
    with pytest.raises(rsa.RSAError, match="marks a speck"):
        rsa.train([scan], tmp_path / "bundle", labels=[label], classes=["tumour=1", "speck=2"], profile="smoke")


def test_masks_table_page_and_seg_agree_class_by_class(home, tmp_path, monkeypatch):
    def two_boxes(models, slices, settings):
        gamma = torch.zeros(len(slices), 2, *slices[0].image.shape[1:])
        gamma[5:9, 0, 5:15, 5:15], gamma[10:12, 1, 15:20, 35:40] = 0.95, 0.7
        return Prediction(gamma, gamma, gamma[:, :1] + 1)

    monkeypatch.setitem(METHODS, "source-only-plus", replace(METHODS["source-only-plus"], predict=two_boxes))
    scan, out = rsa.open_cohort(home / "study/test")["test-00"], tmp_path / "out"
    write_series(scan, tmp_path / "dicom")
    masks = rsa.segment(home / "source", tmp_path / "dicom", out, dicom_seg=True)
    mask, rows = masks["test-00"], read_csv(out / "measurements.csv")
    counts = [np.count_nonzero(mask.voxels == value) for value in VALUES]
    assert [(row["class"], row["side"], row["confidence"]) for row in rows] == [
        ("<b>VS", "right", "0.95"),
        ("cochlea", "left", "0.7"),
    ]
    volumes = np.array(counts) * abs(np.linalg.det(scan.affine)) / 1000
    assert [float(row["volume_cm3"]) for row in rows] == pytest.approx(volumes, abs=1e-3)
    assert "unsure" in rows[1]["doubts"] and "unsure" not in rows[0]["doubts"]
    page = (out / "report.html").read_text("utf-8")
    assert "&lt;b&gt;VS" in page and "<b>VS" not in page and all(f'<path class="c{n}"' in page for n in (0, 1))
    seg = hd.seg.segread(out / "dicom-seg/test-00.dcm")
    assert all(name in segment.SegmentLabel for name, segment in zip(NAMES, seg.SegmentSequence, strict=True))
    assert np.count_nonzero(seg.pixel_array) == sum(counts)
    in_memory = rsa.segment(home / "source", tmp_path / "dicom")
    scores = [rsa.evaluate(found, home / "study/test").as_dict() for found in (out, masks, in_memory)]
    assert scores[0] == scores[1] == scores[2] and "cochlea" in json.dumps(scores[0])
