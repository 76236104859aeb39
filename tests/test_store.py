import ast

import pytest
import torch

from rsa import store
from rsa.data.slices import image_slices
from rsa.device import generator
from rsa.settings import load_settings
from rsa.store import Store, call_fingerprint, fingerprint

VOXELS = torch.rand(2, 8, 8, generator=generator(0)).numpy()


def test_unlike_values_have_unlike_fingerprints():
    values = [1, 1.0, "1", True, None, [1, [2]], [[1], 2], ("a", "bc"), ("ab", "c"), {"a": 1}, {"b": 1}]
    values += [torch.zeros(2), torch.zeros(1, 2), torch.zeros(2).int(), torch.ones(2), torch.nn.ReLU(), torch.nn.Tanh()]
    values += [load_settings("cpu"), load_settings("cpu", loss_lambda=0.2)]
    assert len(set(map(fingerprint, values))) == len(values)


def test_a_damaged_stage_is_made_again(tmp_path):
    first = Store(tmp_path)(image_slices, VOXELS, (4, 4))["images"].clone()
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-5])
    assert torch.equal(Store(tmp_path)(image_slices, VOXELS, (4, 4))["images"], first)


def test_precision_is_part_of_a_stages_name(monkeypatch):
    names = set()
    for precision in ("fp32", "bf16"):
        monkeypatch.setenv("RSA_PRECISION", precision)
        names.add(call_fingerprint("rsa.diffusion"))
    assert len(names) == 2


@pytest.mark.parametrize(("edited", "stale"), [("rsa.data.augment", True), ("rsa.loop", True), ("rsa.finetune", False)])
def test_an_edit_outdates_only_the_stages_that_ran_it(monkeypatch, edited, stale):
    before, syntax = store._code_fingerprint("rsa.controlnet"), store._syntax
    monkeypatch.setattr(store, "_syntax", lambda name: ast.parse("x = 1") if name == edited else syntax(name))
    assert (store._code_fingerprint.__wrapped__("rsa.controlnet") != before) == stale


def test_code_from_outside_the_package_is_never_served_from_the_store(tmp_path):
    calls = []
    for _ in range(2):
        Store(tmp_path)(lambda: calls.append(1) or {})
    assert len(calls) == 2
