"""Commands that want the same cores take turns, and none waits for ever."""

import threading
import time

import pytest

from rsa.core import cores


@pytest.fixture
def contested(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_contested", lambda _: tmp_path / "cores")
    monkeypatch.setattr(cores, "TURN_SECONDS", 0)
    return tmp_path / "cores"


def test_two_commands_alternate_and_never_work_together(contested):
    steps, ready = [], threading.Barrier(2)

    def command(name):
        ready.wait()
        with cores.sharing_cores(2), cores.sharing_cores(2):
            for _ in range(10):
                steps.append(name)
                time.sleep(0.03)
                steps.append(name)
                cores.give_way()

    threads = [threading.Thread(target=command, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(steps) == 40 and steps[::2] == steps[1::2]
    assert "aba" in "".join(steps[::2]) or "bab" in "".join(steps[::2])


def test_a_suspended_command_holds_no_other_up_and_a_failed_one_frees_the_cores(contested, monkeypatch):
    monkeypatch.setattr(cores, "PATIENCE_SECONDS", 0.05)
    with pytest.raises(ZeroDivisionError), cores.sharing_cores(2):
        raise ZeroDivisionError
    suspended, waiting = cores.Turn(contested), cores.Turn(contested)
    suspended.take()
    waiting.take()
    assert suspended.lock.is_locked and not waiting.lock.is_locked
    assert waiting.ends > time.monotonic() + 1, "it goes on alone, and does not wait again at its next step"
    suspended.lock.release()


@pytest.mark.parametrize(("threads", "count", "queues"), [(2, 2, True), (1, 1, False), (8, 16, False), (9, 16, True)])
def test_only_a_command_that_fills_most_of_its_cores_queues(monkeypatch, threads, count, queues):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(count)), raising=False)
    assert bool(cores._contested(threads)) == queues
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert cores._contested(threads) is None
