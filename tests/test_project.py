"""The notebooks are the source, and the layers hold."""

import ast
import json
import re
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import rsa
from rsa.methods import BASELINES, METHODS
from rsa.verbs import cli, reproduce

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def layers():
    """The rows of the table of layers in docs/development.md, from the bottom up, as (name, modules)."""
    section = (ROOT / "docs/development.md").read_text().partition("## Layers")[2]
    rows = re.findall(r"^\| (\w+) \| (`.*?) \|", section, re.MULTILINE)
    return [(name, re.findall(r"`(\w+)/?`", modules)) for name, modules in reversed(rows)]


LEVELS = {module: level for level, (_, modules) in enumerate(layers()) for module in modules}


def level(module):
    return LEVELS[module.split(".")[1]] if module.startswith("rsa.") else 0


def exported(root):
    paths = (path.relative_to(root) for path in (root / "rsa").rglob("*.py"))
    return {
        ".".join(p.with_suffix("").parts): (root / p).read_text()
        for p in paths
        if not any(n[0] == "_" for n in p.parts)
    }


def imported(name, text):
    """The full names of the modules that a module takes names from."""
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom) and node.module]
    return {resolve_name("." * node.level + node.module, name.rpartition(".")[0]) for node in nodes}


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert exported(tmp_path) == exported(ROOT), "run `make export`"


def test_imports_point_down():
    assert set(LEVELS) == {name.split(".")[1] for name in exported(ROOT)}, "give each module a layer"
    for name, text in exported(ROOT).items():
        assert not [used for used in imported(name, text) if level(used) > level(name)], name


def test_models_and_methods_have_no_way_to_a_file():
    for name, text in exported(ROOT).items():
        if layers()[level(name)][0] in ("Models", "Methods") and name != "rsa.methods":
            ways = {
                "pathlib",
                "rsa.core.files",
                "rsa.core.bundle",
                "rsa.data.cohort",
                "rsa.data.volumes",
                "rsa.data.writing",
            }
            assert not imported(name, text) & ways, name


def test_the_commands_for_the_clinic_do_not_import_the_experiments():
    verbs = "rsa.train, rsa.adapt, rsa.segment, rsa.evaluate, rsa.check, rsa.convert"
    code = f"import sys, rsa; {verbs}; sys.exit('rsa.paper' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_notebook_lies_in_the_folder_of_its_module():
    for path in NOTEBOOKS:
        if module := re.search(r"default_exp ([\w.]+)", path.read_text()):
            place = path.relative_to(ROOT / "nbs")
            assert module[1].split(".") == [*place.parent.parts, place.stem.partition("_")[2]]


def test_there_is_one_training_loop():
    loops = {name for name, text in exported(ROOT).items() if ".backward(" in text}
    assert loops == {"rsa.core.loop", "rsa.verbs.peer"}, "the peer's is MONAI's, which is there only to be timed"


def test_help_does_not_wait_for_pytorch():
    code = "import sys, rsa.verbs.cli; rsa.verbs.cli.parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_the_commands_that_run_no_network_do_not_wait_for_pytorch():
    code = "import sys, rsa; rsa.evaluate, rsa.check, rsa.convert; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_segment_does_not_wait_for_diffusers():
    code = "import sys, rsa; rsa.segment; sys.exit('diffusers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_help_names_every_method_and_notebook(capsys):
    for command in ("adapt", "reproduce"):
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
    text = "".join(capsys.readouterr().out.split())
    methods = {name.removesuffix("-plus") if name.removesuffix("-plus") in BASELINES else name for name in METHODS}
    assert all(name in text for name in {*methods, *reproduce.NOTEBOOKS} - {"table2", "table3"})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_saves_no_error_and_no_local_path(path):
    outputs = [output for cell in json.loads(path.read_text())["cells"] for output in cell.get("outputs", [])]
    texts = str([(output.get("text"), output.get("data", {}).get("text/plain")) for output in outputs])
    assert all(output["output_type"] != "error" for output in outputs)
    assert not any(start in texts for start in (str(ROOT), "/tmp/", "/home/", "/Users/", "site-packages"))


@pytest.mark.parametrize("path", [*NOTEBOOKS, *ROOT.glob("*.md"), *ROOT.glob("[df]*/*.md")], ids=lambda path: path.stem)
def test_every_link_leads_somewhere(path):
    text = path.read_text()
    if path.suffix == ".ipynb":
        text = "".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", text)):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_api_reference_has_every_public_name():
    text = (ROOT / "nbs" / "api.ipynb").read_text()
    assert all(f"### {name}\\n" in text and getattr(rsa, name) for name in rsa.__all__)
