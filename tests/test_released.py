"""The programs in the docs of release 0.1.0 run unchanged. `released/` has their code, which is never edited."""

import json
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from rsa.core.settings import profiles
from rsa.profiles import NAMES

pytestmark = pytest.mark.slow

PROGRAMS = sorted(Path(__file__).with_name("released").glob("*.txt"))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_released_program_runs(program, tmp_path, monkeypatch):
    small = profiles()
    small["cpu"], small["small"] = small["smoke"] | {"inherits": "small"}, small["cpu"]
    small["smoke"] = {"inherits": "cpu"}
    monkeypatch.setattr("rsa.core.settings.profiles", lambda: {name: dict(lines) for name, lines in small.items()})
    monkeypatch.setenv("RSA_LESSON_PROFILE", "smoke")
    monkeypatch.setenv("RSA_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    made = runpy.run_path(str(program))
    plt.close("all")
    assert made["adapted" if program.stem != "own_method" else "table"]


def test_the_released_settings_are_kept_or_in_the_changelog():
    manifest = json.loads((Path(__file__).with_name("format1") / "bundles/source/manifest.json").read_text())
    released = {f"{group}_{name}" for group, values in manifest["settings"].items() for name in values}
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    assert not [name for name in released - set(NAMES) if f"`{name}`" not in changelog]
