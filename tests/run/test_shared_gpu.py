"""Workers that share a GPU's memory. The device is a stand-in."""

import threading

import pytest
import torch

from conformance.executors import memory
from conformance.op import OutOfMemory, Refuted, Reply, TooLarge

GPU, TOTAL = torch.device("cuda"), 128 << 20


class Device:
    cached = 0

    def mem_get_info(self, device):
        return TOTAL - self.cached, TOTAL

    def memory_reserved(self, device):
        return self.cached

    def empty_cache(self):
        self.cached = 0


@pytest.fixture
def device(monkeypatch, tmp_path):
    stand_in = Device()
    monkeypatch.setattr(torch, "get_device_module", lambda _: stand_in)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield stand_in
    memory.room_for_one.cache_clear()
    memory._lock.cache_clear()


def raising(error, calls):
    calls.append(error)
    raise error


@pytest.mark.parametrize(("used", "kept"), [(1 << 20, 1 << 20), (2 << 20, 0)])
def test_a_worker_keeps_only_its_share_between_calls(device, used, kept):
    def step():
        device.cached = used
        return Reply()

    memory.beside_others(GPU, step)
    assert device.cached == kept


@pytest.mark.parametrize("error", [OutOfMemory("exception", "raises"), RuntimeError("CUDA error: out of memory")])
def test_a_call_that_runs_out_waits_for_the_large_one(device, error):
    filled, ran_out, events = threading.Event(), threading.Event(), []

    def large():
        with memory.alone(GPU):
            filled.set()
            ran_out.wait(60)
            events.append("freed")

    def small():
        if not events:
            events.append("ran out")
            ran_out.set()
            raise error
        events.append("ran")
        return Reply()

    neighbour = threading.Thread(target=large)
    neighbour.start()
    filled.wait(60)
    memory.beside_others(GPU, small)
    neighbour.join()
    assert events == ["ran out", "freed", "ran"]


@pytest.mark.parametrize(("error", "tries"), [(OutOfMemory("exception", "raises"), 2), (Refuted("exception", ""), 1)])
def test_a_backends_own_error_stands(device, error, tries):
    calls = []
    with pytest.raises(type(error)), memory.alone(GPU):
        memory.beside_others(GPU, lambda: raising(error, calls))
    assert len(calls) == tries


def test_a_call_at_full_size_that_never_fits_is_too_large(device):
    with pytest.raises(TooLarge):
        memory.within_memory(lambda: memory.beside_others(GPU, lambda: raising(MemoryError(), [])))


def test_a_device_that_has_no_figures_of_its_memory_is_asked_for_none():
    reply = Reply()
    assert memory.beside_others(torch.device("mps"), lambda: reply) is reply
