"""Finding GPUs, with a stand-in for nvidia-smi."""

import pytest

from tests.unit.stacks import plan
from trainstack_trainer.node import devices

CARDS = "0, GPU-aa, NVIDIA A100-SXM4-40GB\n1, GPU-bb, NVIDIA A10\n2, GPU-bc, NVIDIA A10\n"
LISTING = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)
  MIG 3g.20gb     Device  0: (UUID: MIG-11)
  MIG 1g.5gb      Device  1: (UUID: MIG-GPU-aa/7/0)
GPU 1: NVIDIA A10 (UUID: GPU-bb)
"""
LOST = "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def install(visible=None, cards=CARDS, code=0):
        tool = tmp_path / "nvidia-smi"
        tool.write_text(f"#!/bin/sh\n[ $1 = -L ] && printf '{LISTING}' || printf '{cards}'\nexit {code}\n")
        tool.chmod(0o755)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRAINSTACK_LOCKS", str(tmp_path / "locks"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._installed.cache_clear()
    yield install
    devices._installed.cache_clear()
    devices._slices.cache_clear()


def selectors(gpu_type=None):
    return [gpu.selector for gpu in devices.real_gpus(gpu_type)]


def refusal(folder, gpus):
    (problem,) = plan(folder, {"runs": {"a": {"command": "true", "gpus": gpus}}}).problems
    return problem


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["0", "1", "2"]),
        ("", []),
        ("0, 2,", ["0", "2"]),
        ("1,1", ["1"]),
        ("1,-1,0", ["1"]),
        ("1,7,0", ["1"]),
        ("GPU-a,GPU-bc", ["0", "2"]),
        ("GPU-b", []),
        ("MIG-11,MIG-GPU-aa/7/0", ["MIG-11", "MIG-GPU-aa/7/0"]),
    ],
)
def test_the_visible_devices_are_read_up_to_the_first_invalid_one(machine, visible, expected):
    machine(visible)
    assert selectors() == expected


def test_slices_have_a_type_and_a_lock_each(machine):
    machine("MIG-11,MIG-GPU-aa/7/0")
    assert selectors("A100 1g.5gb") == ["MIG-GPU-aa/7/0"]
    locks = devices.gpu_locks(devices.real_gpus())
    assert [lock.name for lock in locks] == ["MIG-11", "MIG-GPU-aa-7-0"]


def test_the_cards_beside_a_failed_one_are_used_by_uuid_and_the_error_is_shown(machine, tmp_path):
    machine(cards=f"{LOST}\n1, GPU-bb, NVIDIA A10\n2, [GPU is lost], [GPU is lost]\n", code=15)
    assert selectors() == ["GPU-bb"]
    problem = refusal(tmp_path, 2)
    assert f"has 1: `nvidia-smi` exited with code 15: {LOST}" in problem.message and not problem.warning


def test_a_machine_without_nvidia_s_tool_is_told_that_no_other_gpus_are_found(machine, tmp_path):
    assert "only NVIDIA's GPUs are found" in refusal(tmp_path, 1).message


def test_gpus_behind_an_invalid_item_refuse_only_the_start_of_a_job(machine, tmp_path):
    machine("1,-1,0")
    problem = refusal(tmp_path, 2)
    assert problem.blocks_start and "ignores all that follows '-1'" in problem.message
