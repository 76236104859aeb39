import os
import zipfile
from pathlib import Path

import pytest
import torch

import rsa
from rsa.verbs import cli


def pytest_collection_modifyitems(items):
    for item in items:
        if {"bundle", "real_data"} & set(item.fixturenames):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("it needs a CUDA card")


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return rsa.make_phantom(tmp_path_factory.mktemp("phantom"), patients=2)


@pytest.fixture(scope="session")
def bundle(study, tmp_path_factory):
    return rsa.train(study / "source", tmp_path_factory.mktemp("runs") / "source", method="rsa", profile="smoke")


@pytest.fixture(scope="session")
def adapted(study, bundle):
    return rsa.adapt(bundle, study / "target", bundle.folder.with_name("adapted"))


@pytest.fixture(scope="session")
def plus_bundle(study, bundle):
    return rsa.train(study / "source", bundle.folder.with_name("plus-source"), profile="smoke")


@pytest.fixture(scope="session")
def plus_adapted(study, plus_bundle):
    return rsa.adapt(plus_bundle, study / "target", plus_bundle.folder.with_name("plus-adapted"))


@pytest.fixture(scope="session")
def real_data():
    if "RSA_REAL_DATA" not in os.environ:
        pytest.skip("real scans are not shipped; set RSA_REAL_DATA to a folder that holds vs-mini")
    return Path(os.environ["RSA_REAL_DATA"])


@pytest.fixture(scope="session")
def real_dicom(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dicom")
    for path in (real_data / "dicom").glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder / path.stem)
    return folder


@pytest.fixture
def no_training(monkeypatch):
    """Fail the test if any optimiser is made."""
    monkeypatch.setattr("torch.optim.Optimizer.__init__", lambda *_: pytest.fail("training began"))


@pytest.fixture
def refusal(capsys):
    """Run a command that must fail, and return its one line of complaint."""

    def run(*arguments):
        capsys.readouterr()
        assert cli.main([str(each) for each in arguments]) == 1
        out, err = capsys.readouterr()
        assert out == "" and err.count("rsa: error: ") == 1
        last = err.splitlines()[-1]
        assert last.startswith("rsa: error: ")
        return last

    return run
