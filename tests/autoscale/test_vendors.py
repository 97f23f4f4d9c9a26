"""What differs between the kinds of GPU, with stand-ins for their drivers."""

from types import SimpleNamespace

import pytest
import torch

from memfit.autoscale.device import cuda, memory
from memfit.autoscale.device.hardware import EXPANDABLE_SEGMENTS, FIXED_SEGMENTS
from memfit.autoscale.state.precision import autocast_dtype

GB = 10**9


@pytest.fixture
def settings(monkeypatch):
    """Each setting that torch's allocator is given, on Linux."""
    given = []
    for name in cuda._ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cuda.platform, "system", lambda: "Linux")
    monkeypatch.setattr(cuda.platform, "release", lambda: "6.8.0-generic")
    monkeypatch.setattr(cuda.private, "configure_allocator", given.append)
    return given


@pytest.mark.parametrize(
    ("system", "release", "given", "expected", "expands"),
    [
        ("Linux", "6.8", "", ["expandable_segments:True"], True),
        ("Linux", "6.8", "key:value", ["key:value,expandable_segments:True"], True),
        ("Linux", "6.8", "expandable_segments: True", [], True),
        ("Linux", "6.8", "expandable_segments:False", [], False),
        ("Linux", "6.8", "backend:cudaMallocAsync", [], False),
        ("Linux", "6.6-microsoft-standard-WSL2", "", [], False),
        ("Windows", "11", "", [], False),
    ],
)
def test_expandable_segments_are_used_where_they_work(
    system, release, given, expected, expands, settings, sim, monkeypatch
):
    monkeypatch.setattr(cuda.platform, "system", lambda: system)
    monkeypatch.setattr(cuda.platform, "release", lambda: release)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", given)
    assert cuda.configured_allocator(sim) == (EXPANDABLE_SEGMENTS if expands else FIXED_SEGMENTS)
    assert settings == expected


def test_a_driver_that_fails_only_on_growth_gets_fixed_segments_back(settings, sim, monkeypatch):
    """The default stream has a cached block, from which torch would serve the probe."""
    default = torch.accelerator.current_stream(sim)

    def allocate(*args, **options):
        if torch.accelerator.current_stream(sim) != default:
            raise RuntimeError("CUDA driver error: operation not supported")

    monkeypatch.setattr(torch, "empty", allocate)
    assert cuda.configured_allocator(sim) == FIXED_SEGMENTS
    assert settings[-1] == "expandable_segments:False"
    assert torch.accelerator.current_stream(sim) == default


@pytest.mark.parametrize(
    ("major", "architecture", "dtype"),
    [
        (6, None, None),
        (7, None, torch.float16),
        (8, None, torch.bfloat16),
        (9, "gfx906:sramecc+:xnack-", torch.float16),
        (9, "gfx90a:sramecc+:xnack-", torch.bfloat16),
        (9, "gfx942", torch.bfloat16),
        (10, "gfx1030", torch.float16),
        (11, "gfx1100", torch.bfloat16),
    ],
)
def test_auto_takes_the_16_bits_that_are_not_emulated(major, architecture, dtype, monkeypatch):
    properties = SimpleNamespace(major=major, gcnArchName=architecture)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", architecture and "6.4")
    assert autocast_dtype("auto", torch.device("cuda", 0)) == dtype


def test_any_other_device_says_so_itself(sim):
    assert autocast_dtype("auto", sim) == torch.bfloat16


@pytest.mark.parametrize(("host", "expected"), [(20 * GB, (8, 11)), (2 * GB, (2, 5))])
def test_apples_gpu_shares_the_hosts_memory(host, expected, monkeypatch):
    monkeypatch.setattr(memory, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(memory, "host_memory", lambda: (host, 32 * GB))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11 * GB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 3 * GB)
    device = torch.device("mps", 0)
    assert memory.memory_of(device).free_and_total() == (expected[0] * GB, expected[1] * GB)
    assert (memory.has_float64(device), memory.copies_in_background(device)) == (False, False)


def test_a_gpu_that_cannot_say_what_is_free_counts_as_ours_alone(sim, monkeypatch):
    def refuse(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    for owner, name in ((torch.accelerator, "get_memory_info"), (torch.sim, "mem_get_info")):
        if hasattr(owner, name):
            monkeypatch.setattr(owner, name, refuse)
    assert memory.memory_of(sim) is None
    properties = SimpleNamespace(total_memory=12 * GB)
    monkeypatch.setattr(torch.sim, "get_device_properties", lambda device: properties, False)
    found = memory.memory_of(sim)
    assert found.free_and_total() == (12 * GB - found.reserved(), 12 * GB)
