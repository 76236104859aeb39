"""The experiment notebooks, through `rsa reproduce` and through papermill."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from papermill import inspect_notebook

import rsa
from rsa.methods import METHODS
from rsa.paper.ablation import ablate
from rsa.paper.comparison import compare
from rsa.paper.experiment import open_experiment
from rsa.verbs import cli
from rsa.verbs.reproduce import NOTEBOOKS, run_notebook

EXPERIMENTS = Path(__file__).parents[1] / "nbs" / "experiments"


@pytest.fixture(scope="module")
def results(bundle):
    out = bundle.folder.with_name("results {of} it")
    assert cli.main(["reproduce", "--out", str(out), "--profile", "smoke"]) == 0
    return out


def lines(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def test_every_notebook_takes_the_same_parameters_and_defines_no_logic():
    assert {path.stem for path in EXPERIMENTS.glob("*.ipynb")} == set(NOTEBOOKS)
    for path in EXPERIMENTS.glob("*.ipynb"):
        assert list(inspect_notebook(str(path))) == ["study", "out", "profile", "seeds", "overwrite", "settings"]
        code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
        assert not any(word in code for word in ("def ", "class ", "nbdev", "fastcore"))


def test_one_command_writes_every_table_and_figure(results):
    tables, pictures = ["table1", "table2", "table3", "table4", "claims"], ["figure1", "figure2"]
    expected = {f"{name}.{kind}" for name in tables for kind in ("csv", "md", "tex")}
    expected |= {f"{name}.{kind}" for name in pictures + tables[1:4] for kind in ("png", "pdf")}
    assert {path.name for path in results.iterdir()} == expected | {"run.json", "notebooks"}
    assert {path.stem for path in (results / "notebooks").iterdir()} == {*tables, *pictures}
    assert "image/png" in (results / "notebooks" / "figure2.ipynb").read_text("utf-8")


def test_table1_has_every_row_and_marks_the_papers_figures_as_other_data(results):
    rows = {(row["method"], row["mode"]): row for row in lines(results / "table1.csv")}
    online = {(method.title, "batch") for method in METHODS.values() if method.online}
    central = {(method.title, "centralized") for name, method in METHODS.items() if "source-only" not in name}
    assert set(rows) == {("Source-only", ""), ("RSA+ source-only", ""), ("Target-only", ""), *online, *central}
    assert (rows["TENT", "batch"]["predicts"], rows["RSA", "batch"]["predicts"]) == ("before", "after")
    assert float(rows["Target-only", ""]["dice"]) > float(rows["Source-only", ""]["dice"]) + 20
    assert rows["RSA", "centralized"]["paper_dice"] == "77.83"
    assert all("Paper's Dice (other data)" in (results / f"table1.{kind}").read_text("utf-8") for kind in ("md", "tex"))


@pytest.mark.parametrize(
    ("title", "made"), [("RSA", "adapted"), ("RSA+", "plus_adapted"), ("RSA+ source-only", "plus_bundle")]
)
def test_a_row_is_what_the_four_verbs_give(results, study, title, made, request):
    (row,) = (each for each in lines(results / "table1.csv") if each["method"] == title and each["mode"] != "batch")
    scores = rsa.evaluate(rsa.segment(request.getfixturevalue(made), study / "test"), study / "test")
    figures = [scores.slice.dice, scores.slice.assd, scores.slice.false_alarms, scores.patient.dice]
    assert [float(row[key]) for key in ("dice", "assd", "false_alarms", "patient_dice")] == pytest.approx(figures, 1e-5)


def test_the_record_has_the_circumstances_and_no_path(results):
    text = (results / "run.json").read_text("utf-8")
    record = json.loads(text)
    assert (record["study"], record["profile"], record["seeds"]) == ("the phantom", "smoke", [0])
    assert record["settings"]["select"]["t_r"] == 1 and record["hardware"]["threads"] and record["versions"]["torch"]
    assert results.parent.name not in text and "test-00" not in text


def test_a_second_run_trains_and_generates_nothing(results, no_training, monkeypatch):
    monkeypatch.setattr("rsa.core.store.save_tensors", lambda _, path: pytest.fail(f"{path.name} was made again"))
    monkeypatch.setattr("diffusers.DDIMScheduler.step", lambda *_, **__: pytest.fail("generated again"))
    experiment = open_experiment(None, results, "smoke")
    for table in (compare(experiment), *(ablate(experiment, each) for each in ("t_r", "t_un", "n"))):
        assert table.csv() == (results / f"{table.name}.csv").read_text("utf-8")


def test_a_changed_setting_or_seed_redoes_only_what_depends_on_it(results, monkeypatch):
    trained = []
    monkeypatch.setattr("rsa.core.loop.progress", lambda steps, label: trained.append(label) or steps)
    compare(open_experiment(None, results.with_name("changed"), "smoke", tent_balanced_learning_rate=0.5))
    assert set(trained) <= {"tent_balanced", "tent_balanced_batch"} and "tent_balanced" in trained
    trained.clear()
    table = compare(open_experiment(None, results.with_name("two seeds"), "smoke", seeds=2), ["rsa"])
    assert trained == ["segmenter", "segmenter", "batch_mode", "finetune"], "source, target-only, and no translator"
    assert table.rows[1]["dice"].sd > 0 and "±" in table.markdown()


def test_plain_papermill_gives_the_same_table(results, tmp_path):
    out = results.with_name("by papermill")
    command = [Path(sys.executable).with_name("papermill"), EXPERIMENTS / "table2.ipynb", tmp_path / "done.ipynb"]
    subprocess.run([*command, "-p", "out", out, "-p", "profile", "smoke"], check=True, capture_output=True)
    assert all((out / name).read_bytes() == (results / name).read_bytes() for name in ("table2.csv", "table2.png"))


def test_a_study_folder_and_settings_reach_the_notebook(results, study):
    changes = {"sweep_rates": (1e-3,), "stream_epochs": 1}
    out = rsa.reproduce(study, results.with_name("swept"), profile="smoke", only="sweep", **changes)
    rows = lines(out / "sweep.csv")
    assert {row["data"] for row in rows} == {study.name} and len(rows) == 15 and "dice_at_0.001" in rows[0]
    assert "target cohort" in (out / "sweep.md").read_text("utf-8") and not (out / "claims.md").exists()


def test_the_ablation_of_rsa_plus_runs_on_request(results):
    out = rsa.reproduce(None, results.with_name("parts"), profile="smoke", only="plus", gate_scans=1)
    whole, *rows = lines(out / "parts.csv")
    assert whole["variant"] == "RSA+" and len(rows) == 9 and "without the translator" in [r["variant"] for r in rows]
    scores = [[row[key] for key in ("dice", "assd", "false_alarms")] for row in (whole, rows[0], *rows[-3:])]
    assert len(set(map(tuple, scores))) == 5, "no student, two sets of new source networks, and true labels"
    assert lines(out / "agreement.csv")[0]["figure"] == "agreement"


def test_a_different_run_needs_overwrite_and_then_leaves_nothing_stale(results, refusal, no_training):
    out = Path(shutil.copytree(results, results.with_name("copy")))
    (out / "notes.md").write_text("mine")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    assert "different run" in refusal("reproduce", "--out", out, "--profile", "smoke", "--seeds", 2)
    assert before == {path: path.read_bytes() for path in out.rglob("*.*")}
    open_experiment(None, out, "smoke", seeds=2, overwrite=True)
    assert sorted(path.name for path in out.rglob("*.*")) == ["notes.md", "run.json"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--only table9", "no notebook 'table9'"),
        ("--seeds 0", "from 1"),
        ("--set ablation_t_r_values=0.1,2", "ablation_t_r_values"),
        ("--profile fast", "unknown profile"),
        ("nowhere", "is not a study"),
    ],
)
def test_a_bad_request_is_refused_before_any_notebook_runs(arguments, cause, tmp_path, refusal):
    assert cause in refusal("reproduce", *arguments.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_notebook_that_fails_gives_one_message_with_the_cause(results, refusal):
    out, setting = results.with_name("diverged"), "finetune_learning_rate=1e30"
    message = refusal("reproduce", "--out", out, "--profile", "smoke", "--only", "table3", "--set", setting)
    assert "table3 failed: the finetune training stopped being finite" in message and "table3.ipynb" in message
    assert (out / "notebooks" / "table3.ipynb").exists() and not (out / "table3.csv").exists()


@pytest.mark.parametrize(("code", "cause"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(1)", "died")])
def test_a_bug_or_a_dead_kernel_is_named_too(code, cause, tmp_path):
    notebook = nbformat.read(EXPERIMENTS / "claims.ipynb", 4)
    notebook.cells[2:] = [nbformat.v4.new_code_cell(code)]
    nbformat.write(notebook, tmp_path / "broken.ipynb")
    with pytest.raises(rsa.RSAError, match=f"broken failed: .*{cause}"):
        run_notebook(tmp_path / "broken.ipynb", tmp_path / "done.ipynb", {"seeds": 1})
