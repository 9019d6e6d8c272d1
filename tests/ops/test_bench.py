"""The benchmark's measurements on platforms that lack some of what Linux and CUDA provide."""

import multiprocessing
from unittest import mock

import pytest
import torch

import linf_plugins
from linf_plugins.bench import timing

MPS = torch.device("mps")


def test_timing_on_apples_gpus_calls_synchronize_without_a_device(monkeypatch):
    synchronize = mock.create_autospec(torch.mps.synchronize)
    monkeypatch.setattr(torch.mps, "synchronize", synchronize)
    monkeypatch.setattr(timing, "_BURST_SECONDS", 0)
    workload = mock.Mock()
    assert set(timing.median_seconds({"layer": workload}, MPS, rounds=2)) == {"layer"}
    assert workload.call_count == 3  # a warm-up, and two rounds
    assert synchronize.call_count == 4


def test_memory_is_not_reported_for_apples_gpus():
    assert timing.peak_memory(mock.Mock(), mock.Mock(), MPS) is None


@pytest.mark.slow
def test_the_benchmark_runs_without_a_fork_server_as_on_windows(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    monkeypatch.setattr(timing, "_BURST_SECONDS", 0)
    rows = linf_plugins.benchmark(["kernels"], device="cpu", quick=True)["kernels"]["rows"]
    assert [row["peak MB"] for row in rows] == [None] * 6
    assert all(row["ms"] > 0 for row in rows)
