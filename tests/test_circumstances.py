"""A result does not depend on the program or the machine around the call, and what is wrong with those is named."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import rsa
from rsa.core.device import device, generator, layout, seeded, within_memory
from rsa.data.cohort import open_cohort

pytestmark = pytest.mark.slow

BRIEF = {"profile": "smoke", "method": "source-only", "segmenter_steps": 3}


@contextmanager
def switched(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


AROUND = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "float64": lambda: switched(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "autocast": lambda: torch.autocast("cpu", torch.float16, cache_enabled=False),
    "device": lambda: torch.device("meta"),
    "matmul": lambda: switched(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "no mkldnn": lambda: switched(lambda: True, lambda on: setattr(torch.backends.mkldnn, "enabled", on), False),
    "numpy": lambda: np.errstate(all="raise"),
}


def state():
    switches = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    defaults = torch.get_default_dtype(), torch.get_default_device(), torch.get_float32_matmul_precision()
    return switches, defaults, torch.backends.mkldnn.enabled, np.geterr(), torch.get_rng_state().numpy().tobytes()


def whole_run(study, folder):
    scan = open_cohort(study / "target")["target-00"]
    source = rsa.train(study / "source", folder / "source", **BRIEF)
    adapted = rsa.adapt(source, scan, folder / "adapted", method="tent", stream_steps=2)
    return source.manifest, adapted.manifest, rsa.segment(adapted, scan)[scan.case].voxels.tobytes()


@pytest.fixture(scope="module")
def undisturbed(study, tmp_path_factory):
    return whole_run(study, tmp_path_factory.mktemp("undisturbed"))


@pytest.mark.parametrize("name", AROUND)
def test_the_callers_switches_change_nothing_and_are_left_as_they_were(study, tmp_path, undisturbed, name):
    with AROUND[name]():
        before = state()
        result = whole_run(study, tmp_path)
        assert state() == before
    assert result == undisturbed


def test_calls_in_threads_give_the_weights_of_calls_in_turn(study, tmp_path):
    def train(folder, seed):
        return rsa.train(study / "source", tmp_path / folder / str(seed), seed=seed, **BRIEF).manifest

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train, ["threads"] * 2, range(2)))
    assert together == [train("in turn", seed) for seed in range(2)] and together[0].parts != together[1].parts


def test_initial_weights_are_pytorchs_own_whatever_another_thread_draws():
    def layers(between):
        first = torch.nn.Conv2d(2, 2, 3)
        between()
        return first.state_dict(), torch.nn.Embedding(2, 2).state_dict(), torch.randn(3)

    def draw_elsewhere():
        thread = threading.Thread(target=torch.rand, args=[5])
        thread.start()
        thread.join()

    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator("name").get_state())
        expected = layers(lambda: None)
    with seeded("name"):
        torch.testing.assert_close(layers(draw_elsewhere), expected, atol=0, rtol=0)


def test_apples_gpu_is_used_only_on_request_and_then_in_the_usual_layout(monkeypatch):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.delenv("RSA_DEVICE", raising=False)
    assert device().type == "cpu"
    monkeypatch.setenv("RSA_DEVICE", "mps")
    assert device().type == "mps" and layout() == torch.contiguous_format


@pytest.mark.parametrize(
    "assignments",
    [
        "RSA_DEVICE=tpu",
        "RSA_DEVICE=mps",
        "RSA_PRECISION=fp16",
        "RSA_COMPILE=1",
        "RSA_PLAIN=yes",
        "RSA_CHECKPOINT_SECONDS=soon",
        "RSA_CHECKPOINT_SECONDS=-1",
        "RSA_CHECKPOINT_SECONDS=nan",
        "LOCAL_RANK=first",
        "RANK=x LOCAL_RANK=0",
        "RANK=2 LOCAL_RANK=0 WORLD_SIZE=2",
        "WORLD_SIZE=0 LOCAL_RANK=0",
        "WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=",
    ],
)
def test_a_bad_variable_is_named_before_any_work(study, tmp_path, monkeypatch, refusal, assignments):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    for assignment in assignments.split():
        monkeypatch.setenv(*assignment.split("="))
    culprit = assignments.split()[0]
    assert culprit in refusal("train", study / "source", "--out", tmp_path / "out", "--profile", "smoke")
    with pytest.raises(rsa.RSAError, match=culprit):
        rsa.train(study / "source", tmp_path / "out", **BRIEF)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "place"),
    [
        (torch.OutOfMemoryError(), "GPU"),
        (RuntimeError("CUDA error: out of memory"), "GPU"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "GPU"),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9.0 GB)"), "GPU"),
        (MemoryError(), "computer"),
    ],
)
def test_each_way_of_running_out_of_memory_is_known(error, place):
    with pytest.raises(rsa.RSAError, match=f"the {place} ran out of memory; less"), within_memory("less"):
        raise error


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse memory that they do not have")
def test_a_batch_beyond_the_free_memory_is_an_error_and_not_a_kill(study, tmp_path, monkeypatch, refusal):
    """Each of its tensors would fit, but together they need several times the gigabyte that is said to be free."""
    monkeypatch.setenv("RSA_DEVICE", "cpu")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**30))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    limit = psutil.Process().rlimit(psutil.RLIMIT_DATA)
    changes = ["--set=segmenter_batch_size=2048", "--set=segmenter_widths=64,64", "--set=segmenter_steps=1"]
    train = ["train", study / "source", "--out", tmp_path / "out", "--profile=smoke", "--method=source-only"]
    assert "the computer ran out of memory; lower segmenter_batch_size" in refusal(*train, *changes)
    assert psutil.Process().rlimit(psutil.RLIMIT_DATA) == limit


def test_another_error_is_not_taken_for_lack_of_memory():
    with pytest.raises(RuntimeError, match="shape"), within_memory("less"):
        torch.ones(4).view(3)


def test_a_gpu_too_full_for_the_model_is_not_blamed_on_the_bundle(study, bundle, tmp_path, monkeypatch, refusal):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("torch.nn.Module.to", full)
    for verb in ("segment", "adapt"):
        assert "the GPU ran out of memory" in refusal(verb, bundle.folder, study / "target", "--out", tmp_path / verb)
