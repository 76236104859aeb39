import shutil
from pathlib import Path

import pytest
import torch

import rsa
from rsa.core import store
from rsa.core.device import generator, weights
from rsa.core.store import Store, call_fingerprint, fingerprint
from rsa.data.slices import image_slices
from rsa.evidential import EvidentialUNet
from rsa.profiles import load_settings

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
        names.add(call_fingerprint("rsa.diffusion.train_ddpm"))
    assert len(names) == 2


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Make a change to a copy of the package, and have the store read that copy."""
    package = Path(shutil.copytree(Path(rsa.__file__).parent, tmp_path / "rsa"))

    def forget():
        for cached in (store._syntax, store._definitions, store._code_fingerprint):
            cached.cache_clear()

    def change(file, old, new):
        text = (package / file).read_text("utf-8")
        assert old in text
        (package / file).write_text(text.replace(old, new), "utf-8")
        monkeypatch.setattr(rsa, "__file__", str(package / "__init__.py"))
        forget()

    yield change
    forget()


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("data/augment.py", "0.4 * extent", "0.5 * extent", True),
        ("core/optimisers.py", "range(5)", "range(6)", True),
        ("core/loop.py", "import math", "import cmath as math", True),
        ("core/loop.py", "import math", "import math\nmath.pi = 3", True),
        ("core/settings.py", "math.ceil", "math.floor", True),
        ("diffusion.py", "2 * images - 1", "images", True),
        ("diffusion.py", "An untrained diffusion U-Net.", "Other words.", False),
        ("diffusion.py", "use_clipped_model_output=True", "use_clipped_model_output=False", False),
        ("core/settings.py", "    rho:", "    radius:", False),
        ("finetune.py", "momentum = 1", "momentum = 0.5", False),
    ],
)
def test_an_edit_outdates_only_the_stages_that_can_run_it(edit, file, old, new, stale):
    before = call_fingerprint("rsa.controlnet.train_controlnet")
    edit(file, old, new)
    assert (call_fingerprint("rsa.controlnet.train_controlnet") != before) == stale


def test_an_edit_to_a_models_class_changes_the_models_fingerprint(edit):
    before = fingerprint(model := EvidentialUNet((4, 8)))
    edit("unet.py", "max_pool2d", "avg_pool2d")
    assert fingerprint(model) != before


def test_an_outside_subclass_is_never_served_from_the_store(tmp_path):
    class Mine(EvidentialUNet):
        pass

    assert Store(tmp_path)(weights, Mine((4, 8))) and not list(tmp_path.iterdir())


def test_code_from_outside_the_package_is_never_served_from_the_store(tmp_path):
    calls = []
    for _ in range(2):
        Store(tmp_path)(lambda: calls.append(1) or {})
    assert len(calls) == 2
