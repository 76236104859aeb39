"""The verdict on an adaptation: each witness, and what a failure leaves behind."""

import pytest
import torch
from torch import nn

import rsa
from rsa.core.device import generator
from rsa.data.classes import Class
from rsa.data.facts import ClassFacts
from rsa.data.slices import Slice
from rsa.evidential import Logits
from rsa.paper.comparison import compare
from rsa.paper.experiment import open_experiment
from rsa.plus.probes import edges_kept, probe_masks
from rsa.plus.uncertainty import error_map
from rsa.plus.verdict import verdict
from rsa.profiles import load_settings, with_source
from rsa.report.adaptation import report_folder
from rsa.verbs import cli

TUMOURS, UNKNOWN = ClassFacts(volume_cm3=(0.4, 10)), ClassFacts()
LIVERS = ClassFacts(kind="organ", volume_cm3=(1000, 3000))
COHORT = {"held_out": 70, "steadiness": 0.7, "anatomy": 0.9, "anatomy_turned": 0.7, "edges": 0.6, "voters": 0.3}
MASKS = {"scans": 12, "found": 1, "cm3": 2, "pieces": 1, "share": 0.01, "follows": 0.8, "stays": 0.05}
NOTHING = {"scans": 0, "found": 0}


def judge(facts=TUMOURS, cohort=COHORT, masks=MASKS, corrected=False):
    settings = with_source(load_settings("cpu"), (Class("thing", (1,)),), (facts,))
    return verdict(cohort, [masks], settings, corrected)


@pytest.mark.parametrize(
    ("facts", "cohort", "masks", "expected"),
    [
        (TUMOURS, {}, {}, None),
        (TUMOURS, {}, {"found": 0.2}, None),
        (TUMOURS, {"anatomy": 0.5, "anatomy_turned": 0.55}, {}, "source's anatomy"),
        (TUMOURS, {"anatomy": 0.6, "anatomy_turned": 0.8}, {}, "upside down"),
        (TUMOURS, {"edges": 0.1}, {}, "lose the scans' edges"),
        (TUMOURS, {"held_out": 4}, {}, "held-out"),
        (TUMOURS, {"steadiness": 0.2}, {}, "nothing steady"),
        (TUMOURS, {"steadiness": 0.2, "voters": 0.8}, {}, None),
        (TUMOURS, {"anatomy": 0.62, "anatomy_turned": 0.47}, {}, None),
        (TUMOURS, {}, {"cm3": 14}, "typical thing has 14 cm³"),
        (TUMOURS, {}, {"cm3": 14, "scans": 3}, None),
        (TUMOURS, {}, {"cm3": 0.05}, "typical thing has 0.05 cm³"),
        (TUMOURS, {}, {"pieces": 4}, "4 pieces"),
        (TUMOURS, {}, {"follows": 0.1}, "does not follow"),
        (TUMOURS, {}, {"stays": 0.9}, "by its place"),
        (UNKNOWN, {}, {"share": 0.9}, "marks 90%"),
        (LIVERS, {}, {"cm3": 1500, "share": 0.3, "stays": 0.9}, None),
        (LIVERS, {}, {"cm3": 1500, "found": 0.3}, "no thing in most"),
    ],
)
def test_each_witness_has_its_one_reason(facts, cohort, masks, expected):
    reasons, warnings = judge(facts, COHORT | cohort, MASKS | masks)
    assert [expected in reason for reason in reasons] == ([True] if expected else []) and not warnings


def test_what_is_not_known_counts_neither_way_and_to_find_nothing_is_to_fail():
    assert judge(UNKNOWN, {"edges": 0.6, "voters": 0.1}) == ([], [])
    assert "finds nothing" in judge(masks=NOTHING)[0][0]


def test_steadiness_at_home_and_corrections_soften_it():
    reasons, (warning,) = judge(cohort=COHORT | {"steadiness": 0.9, "anatomy_turned": 1})
    assert not reasons and "upside down" in warning
    assert judge(cohort=COHORT | {"held_out": 4, "steadiness": 0.1}, corrected=True) == ([], [])


class ByRule(nn.Module):
    reach_mm = 0

    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def forward(self, slabs):
        return Logits(40 * self.rule(slabs[:, 1:2]).float() - 20)


def test_the_probes_tell_a_model_of_looks_from_a_model_of_places():
    mask = torch.zeros(3, 1, 60, 60, dtype=torch.bool)
    mask[..., 20:26, 8:16] = True
    scan = [Slice(0.3 + 0.6 * plane, "a", at, (1, 1, 1)) for at, plane in enumerate(mask)]

    def stands_out(images):
        return (images - images.median()).abs() > 0.6 * (images.max() - images.min()) + 0.05

    by_look = probe_masks(ByRule(stands_out), scan, mask, 0)
    by_place = probe_masks(ByRule(lambda images: mask[: len(images)].to(images.device)), scan, mask, 0)
    assert by_look["follows"] > 0.9 and by_look["stays"] < 0.1
    assert by_place["follows"] < 0.1 and by_place["stays"] > 0.9


def test_edges_are_kept_by_a_negative_and_lost_by_another_image_or_a_blank():
    one, other = torch.rand(2, 1, 80, 80, generator=generator(0))
    assert edges_kept(one, 1 - 0.5 * one) == pytest.approx(1, abs=1e-4)
    assert abs(edges_kept(one, other)) < 0.1 and edges_kept(one, 0 * one) == 0


def test_the_error_map_is_the_chance_of_another_label_than_the_masks():
    gamma = torch.tensor([0.6, 0.3]).view(1, 2, 1, 1).expand(3, 2, 9, 9)
    mask = torch.tensor([[True, False], [False, True], [False, False]]).view(3, 2, 1, 1).expand_as(gamma)
    assert error_map(gamma, mask)[:, 0, 4, 4].tolist() == pytest.approx([0.9 * 0.4, 0.9 * 0.7, 0.9 * 0.9])
    assert not error_map(gamma / 1000, mask)[2].any() and error_map(gamma / 100, mask)[2].all()


DOOMED = {"verdict_refuses": True, "verdict_least_edges": 1}


def test_a_failure_writes_its_report_and_no_model_until_it_is_forced(study, plus_bundle, plus_adapted, refusal):
    out = plus_bundle.folder.with_name("doomed")
    command = ["adapt", plus_bundle.folder, study / "target", "--out", out]
    command += [part for name, value in DOOMED.items() for part in ("--set", f"{name}={value}")]
    error = refusal(*command)
    assert "no model is written" in error and "--force" in error and not out.exists()
    assert "**Verdict: failed.**" in (report_folder(out) / "report.md").read_text("utf-8")
    assert "no model is written" in refusal(*command, "--set", "verdict_least_following=1"), "another try may follow"
    assert cli.main([*map(str, command), "--force"]) == 0 and rsa.Bundle.open(out).manifest.report["failures"]
    rsa.segment(out, study / "test/images/test-00.nii.gz", out.with_name("doomed-masks"))
    assert "it failed" in out.with_name("doomed-masks").joinpath("report.html").read_text("utf-8")


def test_a_failure_does_not_cost_the_model_that_it_was_to_replace(study, plus_bundle, plus_adapted):
    out = plus_bundle.folder.with_name("kept")
    earlier, page = rsa.adapt(plus_bundle, study / "target", out), (report_folder(out) / "report.md").read_bytes()
    with pytest.raises(rsa.RSAError, match="kept-failed-report"):
        rsa.adapt(plus_bundle, study / "target", out, overwrite=True, **DOOMED)
    assert rsa.Bundle.open(out) == earlier and (report_folder(out) / "report.md").read_bytes() == page


def test_smoke_never_refuses(study, plus_bundle, plus_adapted):
    lenient = rsa.adapt(plus_bundle, study / "target", plus_bundle.folder.with_name("lenient"), verdict_least_edges=1)
    assert lenient.manifest.report["failures"]


def test_a_table_scores_a_failed_run_and_marks_it(study, plus_bundle, plus_adapted):
    table = compare(
        open_experiment(study, plus_bundle.folder.with_name("failed-results"), "smoke", **DOOMED), ["rsa-plus"]
    )
    assert table.rows[-1]["dice"].mean > 0
    assert any("rsa-plus (centralized, seed 0) failed its verdict" in note for note in table.notes)
