"""An interrupted run loses little and ends the same, and a failing one loses nothing."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import rsa
from rsa.core import checkpoint
from rsa.core.checkpoint import checkpoints_in, load_state
from rsa.core.files import claimed
from rsa.core.loop import fit
from rsa.profiles import load_settings

pytestmark = pytest.mark.slow

BRIEF = {"profile": "smoke", "segmenter_steps": 12, "generalist_steps": 12, "painter_steps": 12}


@pytest.fixture
def interrupted(monkeypatch):
    """Run something again and again, each time stopping it at its second checkpoint. Gives its result and the count."""

    def run(work):
        real, saves, stops = checkpoint.save_tensors, 0, 0

        def save(*arguments):
            nonlocal saves
            real(*arguments)
            if (saves := saves + 1) % 2 == 0:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setenv("RSA_CHECKPOINT_SECONDS", "0")
            patch.setattr(checkpoint, "save_tensors", save)
            while stops < 50:
                try:
                    return work(), stops
                except KeyboardInterrupt:
                    stops += 1
        pytest.fail("it starts again from the beginning")

    return run


def test_every_source_training_resumes_to_the_same_weights(study, tmp_path, interrupted):
    steps = {f"{name}_steps": 5 for name in ("segmenter", "ddpm", "controlnet", "generalist", "painter")}
    how = {"method": ["rsa", "rsa-plus"], "profile": "smoke", "ddpm_optimiser": "adamw", "ddpm_passes": 2, **steps}
    unbroken = rsa.train(study / "source", tmp_path / "a" / "bundle", **how)
    broken, stops = interrupted(lambda: rsa.train(study / "source", tmp_path / "b" / "bundle", **how))
    assert stops == 12 and broken.manifest == unbroken.manifest and not list(tmp_path.rglob("*.checkpoint"))


@pytest.mark.parametrize(
    ("method", "mode", "changes"),
    [
        ("rsa", "centralized", {"finetune_steps": 5}),
        ("rsa", "batch", {"batch_mode_batch_size": 12}),
        ("eata-balanced", "batch", {}),
        ("sar", "centralized", {"sar_optimiser": "sgd", "sar_learning_rate": 1, "sar_reset_share": 0.99}),
        ("cotta", "batch", {}),
        ("fsm", "centralized", {}),
    ],
)
def test_an_adaptation_resumes_to_the_same_model_and_predictions(
    study, bundle, tmp_path, interrupted, method, mode, changes
):
    source = rsa.train(
        study / "source", bundle.folder.with_name("with-fisher"), method=["rsa", "eata"], profile="smoke"
    )

    def adapt(name):
        masks = tmp_path / name / "masks" if mode == "batch" else None
        result = rsa.adapt(
            source, study / "target", tmp_path / name / "out", method=method, mode=mode, masks=masks, **changes
        )
        return result.manifest, {
            path.name: path.read_bytes() for path in (tmp_path / name).glob("rsa-work/*.safetensors")
        }

    broken, stops = interrupted(lambda: adapt("broken"))
    assert stops > 1 and broken == adapt("unbroken")


def test_after_kill_9_the_same_command_ends_with_the_same_weights(study, tmp_path):
    options = [f"--set={name}={value}" for name, value in BRIEF.items() if name != "profile"]
    command = [
        sys.executable,
        "-m",
        "rsa",
        "train",
        study / "source",
        "--out",
        tmp_path / "a/bundle",
        "--profile=smoke",
        *options,
    ]
    environment = os.environ | {"RSA_CHECKPOINT_SECONDS": "0"}
    with subprocess.Popen(command, env=environment) as process:
        while process.poll() is None and not list(tmp_path.glob("a/rsa-work/train_generalist*.checkpoint")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (tmp_path / "a/bundle").exists()
    again = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "Resuming the generalist training" in again.stderr and not list(tmp_path.rglob(".rsa-partial*"))
    assert (
        rsa.Bundle.open(tmp_path / "a/bundle").manifest
        == rsa.train(study / "source", tmp_path / "b/bundle", **BRIEF).manifest
    )


def stopped_half_way(study, out, monkeypatch, failure):
    """Fail the fifth checkpoint of a training."""
    real, calls = os.replace, []

    def replace(draft, final):
        if Path(final).suffix == ".checkpoint" and (calls.append(1) or len(calls) == 5):
            raise failure
        real(draft, final)

    monkeypatch.setenv("RSA_CHECKPOINT_SECONDS", "0")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises((rsa.RSAError, KeyboardInterrupt)) as caught:
        rsa.train(study / "source", out, **BRIEF)
    return str(caught.value), next(out.parent.glob("rsa-work/*.checkpoint"))


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(study, tmp_path, monkeypatch, capsys):
    message, path = stopped_half_way(
        study, tmp_path / "out", monkeypatch, OSError(errno.ENOSPC, "No space left on device")
    )
    assert "rsa-work (No space left on device); free some space" in message and load_state(path)["done"] == 4
    rsa.train(study / "source", tmp_path / "out", **BRIEF)
    assert "after step 4 of 12" in capsys.readouterr().err


def test_a_half_written_checkpoint_is_named_and_not_used(study, tmp_path, monkeypatch, capsys):
    _, path = stopped_half_way(study, tmp_path / "a/out", monkeypatch, KeyboardInterrupt)
    path.write_bytes(path.read_bytes()[:-9])
    mended = rsa.train(study / "source", tmp_path / "a/out", **BRIEF)
    assert f"{path} is damaged" in capsys.readouterr().err
    assert mended.manifest == rsa.train(study / "source", tmp_path / "b/out", **BRIEF).manifest


def test_weights_that_are_not_finite_never_replace_a_checkpoint(tmp_path, monkeypatch):
    model = torch.nn.Linear(1, 1)

    def loss(x):  # at the fourth step the loss is 0, and its gradient is not a number
        return (model(x[None]).float() * (x - 3)).square().sum().sqrt()

    monkeypatch.setenv("RSA_CHECKPOINT_SECONDS", "0")
    with pytest.raises(rsa.RSAError, match="finite at step 4"), checkpoints_in(path := tmp_path / "progress"):
        fit(
            model,
            lambda step, _: [torch.tensor([1.0 * step])],
            loss,
            load_settings("smoke").ddpm,
            steps=9,
            seed=0,
            label="ddpm",
        )
    assert load_state(path)["done"] == 3 and load_state(path)["parts"][0]["weight"].isfinite().all()


def test_a_second_run_on_one_folder_is_turned_away(study, bundle, tmp_path, refusal, no_training):
    out = tmp_path / "out"
    with claimed(out, tmp_path / "rsa-work"), claimed(out):
        for command in (
            ["train", study / "source"],
            ["reproduce", study],
            *([verb, bundle.folder, study / "target"] for verb in ("adapt", "segment")),
        ):
            assert "another run is writing" in refusal(*command, "--out", out)
    assert len(rsa.segment(bundle, study / "target", out)) == 2
