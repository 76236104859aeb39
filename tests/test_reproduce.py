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
from rsa.core.files import files_under
from rsa.core.outputs import Output
from rsa.methods import METHODS
from rsa.paper.ablation import ablate
from rsa.paper.comparison import compare
from rsa.paper.experiment import open_experiment
from rsa.verbs import cli
from rsa.verbs.reproduce import NOTEBOOKS, files_made_by, run_notebook

pytestmark = pytest.mark.slow

EXPERIMENTS = Path(__file__).parents[1] / "nbs" / "experiments"


@pytest.fixture(scope="module")
def results(bundle):
    out = bundle.folder.with_name("results {of} it")
    assert cli.main(["reproduce", "--out", str(out), "--profile", "smoke"]) == 0
    return out


def lines(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def test_every_notebook_takes_the_same_parameters_and_defines_no_logic():
    assert {path.stem for path in EXPERIMENTS.glob("*.ipynb")} == {*NOTEBOOKS, "summary"}
    usual = "study out profile seeds classes plane methods plugin overwrite settings"
    for path in EXPERIMENTS.glob("*.ipynb"):
        assert " ".join(inspect_notebook(str(path))) == ("studies out overwrite" if path.stem == "summary" else usual)
        code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
        assert not any(word in code for word in ("def ", "class ", "nbdev", "fastcore"))


def test_one_command_writes_every_table_and_figure(results):
    tables, pictures = ["table1", "table2", "table3", "table4", "claims"], ["gap", "figure1", "figure2"]
    expected = {f"{name}.{kind}" for name in tables for kind in ("csv", "md", "tex")}
    expected |= {f"{name}.{kind}" for name in pictures + tables[1:4] for kind in ("png", "pdf")}
    assert {path.name for path in results.glob("[!.]*")} == expected | {"run.json", "cases.csv", "notebooks"}
    announced = {results / file for name in tables + pictures for file in files_made_by(name)}
    assert announced == set(files_under(results)) - {results / "run.json"}
    assert {path.stem for path in (results / "notebooks").iterdir()} == {*tables, *pictures}
    assert "image/png" in (results / "notebooks" / "figure2.ipynb").read_text("utf-8")


def test_table1_has_every_row_and_marks_the_papers_figures_as_other_data(results):
    rows = {(row["method"], row["mode"]): row for row in lines(results / "table1.csv")}
    usual = {name: method for name, method in METHODS.items() if "balanced" not in name and "from" not in method.title}
    online = {(method.title, "batch") for method in usual.values() if method.online}
    central = {(method.title, "centralized") for name, method in usual.items() if "source-only" not in name}
    assert set(rows) == {("Source-only", ""), ("RSA+ source-only", ""), ("Target-only", ""), *online, *central}
    assert (rows["TENT", "batch"]["predicts"], rows["RSA", "batch"]["predicts"]) == ("before", "after")
    assert float(rows["Target-only", ""]["dice"]) > float(rows["Source-only", ""]["dice"]) + 20
    assert rows["RSA", "centralized"]["paper_dice"] == "77.83"
    assert all("Paper's Dice (other data)" in (results / f"table1.{kind}").read_text("utf-8") for kind in ("md", "tex"))


@pytest.mark.parametrize(
    ("title", "made"), [("RSA", "adapted"), ("RSA+", "plus_adapted"), ("RSA+ source-only", "plus_bundle")]
)
def test_a_row_is_what_the_four_verbs_give(results, study, title, made, request):
    (row,) = (row for row in lines(results / "table1.csv") if row["method"] == title and row["mode"] != "batch")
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
    for table in (compare(experiment), *(ablate(experiment, setting) for setting in ("t_r", "t_un", "n"))):
        assert table.csv() == (results / f"{table.name}.csv").read_text("utf-8")


def test_a_changed_setting_or_seed_redoes_only_what_depends_on_it(results, monkeypatch):
    trained = []
    monkeypatch.setattr("rsa.core.loop.progress", lambda steps, label: trained.append(label) or steps)
    compare(open_experiment(None, results.with_name("changed"), "smoke", tent_learning_rate=0.5))
    assert set(trained) <= {"tent", "tent_batch"} and "tent" in trained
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
    changes = {"sweep_rates": (1e-3,), "stream_steps": 1, "fsm_steps": 1}
    out = rsa.reproduce(study, results.with_name("swept"), profile="smoke", only="sweep", **changes)
    rows = lines(out / "sweep.csv")
    assert {row["data"] for row in rows} == {study.name} and len(rows) == 10 and "dice_at_0.001" in rows[0]
    assert "target cohort" in (out / "sweep.md").read_text("utf-8") and not (out / "claims.md").exists()


def test_the_ablation_of_rsa_plus_runs_on_request(results):
    out = rsa.reproduce(None, results.with_name("parts"), profile="smoke", only="plus")
    rows = {row["variant"]: [row[key] for key in ("dice", "assd", "false_alarms")] for row in lines(out / "parts.csv")}
    assert next(iter(rows)) == "RSA+" and len(rows) == 9 and "without the translator" in rows
    assert not {"without pretrained weights", "without pasted lesions"} & set(rows), "this run has neither"
    others = ["without adapting", "without the student", *list(rows)[-3:]]
    assert len({tuple(rows[name]) for name in others}) == 5, "two sets of new source networks, and true labels"
    assert lines(out / "agreement.csv")[0]["figure"] == "agreement"
    for row in lines(out / "choices.csv"):
        gain, taken = float(row["dice_gain"]), row["taken"] == "yes"
        assert abs(gain) < 0.1 or (row["right"] == "yes") == (taken == (gain > 0))


def test_a_different_run_needs_overwrite_and_then_leaves_nothing_stale(results, refusal, no_training):
    out = Path(shutil.copytree(results, results.with_name("copy")))
    (out / "notes.md").write_text("mine")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    assert "different run" in refusal("reproduce", "--out", out, "--profile", "smoke", "--seeds", 2)
    assert before == {path: path.read_bytes() for path in out.rglob("*.*")}
    open_experiment(None, out, "smoke", seeds=2, overwrite=True)
    assert [path.name for path in files_under(out)] == ["notes.md", "run.json"]


@pytest.mark.parametrize("name", ["table1.csv", "cases.csv", "claims.md", "notebooks/table1.ipynb"])
def test_an_edited_result_is_refused_before_any_notebook_runs(name, results, tmp_path, refusal):
    out = shutil.copytree(results, results.with_name(tmp_path.name))
    (out / name).write_text("edited")
    assert f"{name} was changed" in refusal("reproduce", "--out", out, "--profile", "smoke", "--only", "table1")
    assert (out / name).read_text() == "edited"


def test_overwrite_replaces_an_edited_result_but_nobody_elses_file(results, refusal):
    out = shutil.copytree(results, results.with_name("edited"))
    for name in ("claims.md", "table2.md", "sweep.csv"):
        (out / name).write_text("mine")
    command = ["reproduce", "--out", str(out), "--profile", "smoke", "--overwrite", "--only"]
    assert "no record of writing it" in refusal(*command, "sweep")
    assert cli.main([*command, "claims"]) == 0
    assert (out / "claims.md").read_bytes() == (results / "claims.md").read_bytes()
    assert (out / "table2.md").read_text() == (out / "sweep.csv").read_text() == "mine"


def test_the_results_of_the_first_release_are_kept_until_overwrite(results, refusal, no_training):
    out = results.with_name("released")
    (out / "notebooks").mkdir(parents=True)
    record = {"run": "0" * 32, "slices": {"source": 56}, "versions": {"rsa": "0.1.0"}, "settings": {"gone": {"x": 1}}}
    (out / "run.json").write_text(json.dumps(record))
    for name in ("table1.csv", "figure2.png", "notebooks/table1.ipynb", "notes.md"):
        (out / name).write_text("old")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    message = refusal("reproduce", "--out", out, "--profile", "smoke", "--only", "claims")
    assert "an earlier release" in message and "--overwrite" in message
    assert before == {path: path.read_bytes() for path in out.rglob("*.*")}
    open_experiment(None, out, "smoke", overwrite=True)
    assert [path.name for path in files_under(out)] == ["notes.md", "run.json"]


def test_results_go_neither_in_the_study_nor_in_a_bundle(study, bundle, tmp_path, refusal):
    (tmp_path / "link").symlink_to(study)
    for home, out, cause in [
        (study, study / "results", "part of the input"),
        (study, tmp_path / "link" / "test" / "results", "part of the input"),
        (bundle.folder, bundle.folder / "results", "is a bundle"),
        (bundle.folder, bundle.folder, "is a bundle"),
    ]:
        before = set(home.rglob("*"))
        assert cause in refusal("reproduce", study, "--out", out, "--profile", "smoke", "--overwrite")
        assert set(home.rglob("*")) == before


def test_a_damaged_phantom_in_the_work_folder_is_made_again(tmp_path):
    first = open_experiment(None, tmp_path / "out", "smoke", protocol_phantom_patients=1)
    (path,) = tmp_path.glob("rsa-work/phantom-*/test/images/*.nii.gz")
    whole = path.read_bytes()
    path.write_bytes(whole[:4096] + bytes(4096) + whole[8192:])
    assert open_experiment(None, tmp_path / "out", "smoke", protocol_phantom_patients=1).output.run == first.output.run
    assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--only table9", "no notebook 'table9'"),
        ("--seeds 0", "from 1"),
        ("--set ablation_t_r_values=0.1,2", "ablation_t_r_values"),
        ("--profile fast", "unknown profile"),
        ("--profile smoke --set protocol_phantom_patients=1 --classes liver=7", "value 7"),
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
        run_notebook(tmp_path / "broken.ipynb", Output(tmp_path / "out", "results"), {"seeds": 1})
    assert code in (tmp_path / "out" / "notebooks" / "broken.ipynb").read_text("utf-8")
