"""Every setting is explained, bounded and heeded."""

import ast
import re
from pathlib import Path

import pytest

import rsa
from rsa.core.settings import groups_of, profiles
from rsa.methods import METHODS, PARTS
from rsa.profiles import EXPERIMENT_GROUPS, NAMES, Profile, load_settings

PACKAGE = Path(rsa.__file__).parent


def test_each_profile_changes_only_what_it_must():
    sections = profiles()
    assert list(sections) == ["paper", "gpu", "cpu", "smoke"]
    for name in ("gpu", "cpu", "smoke"):
        inherited = load_settings(sections[name].pop("inherits")).model_dump()
        own = load_settings(name).model_dump()
        for group, field in map(NAMES.get, sections[name]):
            assert own[group][field] != inherited[group][field], (name, group, field)


@pytest.mark.parametrize("profile", ["paper", "gpu", "cpu", "smoke"])
def test_the_listing_names_every_setting_and_reads_back_as_the_profile(profile, tmp_path, monkeypatch):
    expected, listing = load_settings(profile), str(rsa.settings(profile))
    assert set(re.findall(r"^(?:# )?(\w+) (?:=|is not set)", listing, re.MULTILINE)) >= set(NAMES)
    (tmp_path / "settings.ini").write_text(listing)
    monkeypatch.setattr("rsa.core.settings.SETTINGS_FILE", str(tmp_path / "settings.ini"))
    assert load_settings(profile) == expected


def test_every_group_belongs_to_a_part_or_a_method():
    named = {group for entry in (*PARTS.values(), *METHODS.values()) for group in entry.settings}
    assert named | {"grid", "doubt", *EXPERIMENT_GROUPS} == set(groups_of(Profile))


def unread(groups):
    """The settings that no module reads as an attribute, of those modules that name their group or its class."""
    trees = [ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py") if path.name != "_modidx.py"]
    read = [{node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)} for tree in trees]
    named = [{node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} for tree in trees]
    missing = []
    for group, kind in groups.items():
        classes = {parent.__name__ for parent in kind.__mro__ if parent.__name__.endswith("Settings")}
        users = [
            attributes for attributes, names in zip(read, named, strict=True) if group in attributes or names & classes
        ]
        missing += [f"{group}_{field}" for field in kind.model_fields if not any(field in user for user in users)]
    return missing


def test_every_setting_is_used():
    groups = dict(groups_of(Profile))
    del groups["ablation"]  # read by computed names; the tests of Tables 2 to 4 show that each has its effect
    assert unread(groups) == []


def test_an_invented_setting_is_seen_to_be_unused():
    class Invented(groups_of(Profile)["contrast"]):
        rho: float = 1  # a name that another group has
        shape_prior: float = 1

    assert unread({"contrast": Invented}) == ["contrast_rho", "contrast_shape_prior"]


@pytest.mark.parametrize("value", ["1e300", "nan", "-1", "10000000000000000000", "x", ""])
def test_an_absurd_value_is_refused_by_name(value):
    harmless = re.compile(r".*(learning_rate|sweep_rates|fewest_\w+s|tumour_pixels)") if value[:2] == "10" else None
    for name in set(NAMES) - {"denoiser_attention_levels"}:
        if not (harmless and harmless.fullmatch(name)):
            with pytest.raises(rsa.RSAError, match=f"bad setting {name}"):
                load_settings("smoke", **{name: value})
