"""Two processes on the CPU, started by torchrun, which talk over the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import rsa
from rsa.data.cohort import open_cohort
from rsa.data.writing import save_scan

SCRIPT = """
import json
import sys
from pathlib import Path

import rsa
import rsa.core.store
from rsa.core.messages import launched_as

study, bundle, out = map(Path, sys.argv[1:4])
save, own = rsa.core.store.save_tensors, out / f"rank{launched_as().rank}"
rsa.core.store.save_tensors = lambda tensors, path: [save(tensors, each) for each in (own / path.name, path)]
source = rsa.train(study / "source", out / "source", **json.loads(sys.argv[4]))
rsa.adapt(bundle, study / "target", out / "adapted", finetune_steps=3)
rsa.adapt(source, study / "target", out / "plus")
"""
TRAINING = {"method": ["rsa-plus", "rsa"], "profile": "smoke", "ddpm_batch_size": 5, "ddpm_optimiser": "sgd"}
TRAINING |= {f"{name}_steps": 4 for name in ("segmenter", "ddpm", "controlnet", "generalist", "painter")}


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"RSA_DEVICE": "cpu", "RSA_PRECISION": "fp32", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [*command, f"--master-port={port}", *arguments], env=environment, capture_output=True, text=True, timeout=300
    )


@pytest.fixture(scope="module")
def runs(study, bundle, tmp_path_factory):
    """The folders of the same work done by one process and by two, on a cohort with two shapes of slice."""
    one, two, mixed = (tmp_path_factory.mktemp(name) for name in ("one", "two", "mixed"))
    (mixed / "source").symlink_to(study / "source")
    first, second = open_cohort(study / "target").values()
    for scan in (first, rsa.Scan(second.case, second.voxels[8:], second.affine)):
        save_scan(scan, mixed / "target")
    (script := mixed / "run.py").write_text(SCRIPT)
    result = torchrun(script, mixed, bundle.folder, two, json.dumps(TRAINING))
    assert result.returncode == 0, result.stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RSA_DEVICE", "cpu")
        patch.setenv("RSA_PRECISION", "fp32")
        rsa.train(study / "source", one / "source", **TRAINING)
        rsa.adapt(bundle, mixed / "target", one / "adapted", finetune_steps=3)
    return one, two


def stages(folder, pattern):
    return {path.name: load_file(path) for path in folder.glob(f"{pattern}-*.safetensors")}


def test_both_ranks_end_with_equal_weights_and_batch_norm_statistics(runs):
    first, second = (
        stages(runs[1] / rank, "train_*") | stages(runs[1] / rank, "finetune_*") for rank in ("rank0", "rank1")
    )
    assert len(first) >= 6 and any("running_var" in name for state in first.values() for name in state)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_without_batch_norm_two_processes_train_what_one_does_even_on_uneven_shares(runs):
    one, two = (stages(each / "rsa-work", "train_ddpm") for each in runs)
    assert one
    torch.testing.assert_close(one, two, atol=1e-6, rtol=0)


def test_the_ranks_share_the_translation_and_make_the_generations_of_one_process(runs):
    one, two = (stages(each / "rsa-work", "generate") for each in runs)
    torch.testing.assert_close(one, two, atol=1, rtol=0)  # grey levels of 255
    for pattern in ("generate", "poll_generations"):
        first, second = (set(stages(runs[1] / rank, pattern)) for rank in ("rank0", "rank1"))
        assert first and second and not first & second
    assert rsa.Bundle.open(runs[1] / "plus").manifest.mode and (runs[1] / "plus-report/report.md").exists()


def test_a_command_that_cannot_be_shared_says_so(study, monkeypatch, refusal):
    for name, value in {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "only `train` and `adapt`" in refusal("check", study)
