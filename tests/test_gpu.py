"""The GPU code path: on a GPU if there is one, and on the meta device or with mocks everywhere."""

import os
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from test_compile import record_losses
from test_every_method import SOURCE_METHODS, compute_target_accuracy, make_color_task, make_trainer, train_method
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from uda_nb.core.hardware import Hardware, detect_hardware, get_fastest_precision, get_memory_format
from uda_nb.data.randaugment import COLOR_OPERATIONS
from uda_nb.training import trainer as trainer_module


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tune", ["head", "lora", "last-1", "all"])
@pytest.mark.parametrize("method", SOURCE_METHODS)
def test_method_learns_on_gpu(method, tune):
    trainer, task = train_method(method, tune, make_color_task(), device=None)
    assert compute_target_accuracy(trainer, task) >= 0.9


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("method", ["sda-tcl", "cdac"])
def test_cuda_step_never_synchronizes(method):
    trainer, _ = train_method(method, "all", make_color_task(), device="cuda")
    assert trainer.feed.rows["target"](torch.arange(1)).dtype == torch.uint8
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            trainer.train_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(
    ("method", "tune"), [("sda-tcl", "all"), ("cdac", "all"), ("dann", "lora"), ("dann", "last-1")]
)
def test_compiled_backbone_gives_the_same_losses_on_cuda(method, tune, monkeypatch):
    monkeypatch.setattr(trainer_module, "BATCH_NORM_WARMUP_STEPS", 2)
    _, expected = record_losses(method, "cuda", compile=False, tune=tune)
    _, actual = record_losses(method, "cuda", compile=True, tune=tune)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)  # convolutions may round to TF32


class SingleDeviceMode(TorchDispatchMode):
    """Rejects, as a GPU would, an operation on non-scalar tensors that are on different devices."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf) and leaf.dim()]
        assert len({tensor.device for tensor in tensors}) <= 1, operation
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("tune", ["head", "all"])
@pytest.mark.parametrize("method", SOURCE_METHODS)
def test_step_stays_on_its_device_and_reads_no_values(method, tune, monkeypatch):
    """The meta device holds shapes but no values, so any device-to-host copy fails on it."""
    # It supports neither fused optimizers nor autocast.
    monkeypatch.setattr(trainer_module, "make_optimizer", partial(trainer_module.make_optimizer, fused=None))
    monkeypatch.setattr(Hardware, "run", lambda _, module, inputs: module(inputs))
    hardware = replace(detect_hardware("cpu"), device=torch.device("meta"))
    trainer, _ = make_trainer(method, tune, make_color_task(shot_count=3), hardware, steps=2, affine=0.1)
    with SingleDeviceMode():
        trainer.train_step()
        if method == "anchor":
            trainer.feed.step += 1  # skip its one pseudo-label refinement, which runs on the host
        losses = trainer.train_step()
    assert losses
    assert all(loss.is_meta for loss in losses.values())


@pytest.mark.parametrize("name", COLOR_OPERATIONS)
def test_color_operation_creates_no_device_tensor_from_a_list(name, monkeypatch):
    """That is a host-to-device copy, which synchronizes."""
    make_tensor = torch.tensor

    def make_host_tensor(data, device=None, **keywords):
        assert device is None
        return make_tensor(data, **keywords)

    monkeypatch.setattr(torch, "tensor", make_host_tensor)
    images = torch.empty(2, 3, 8, 8, dtype=torch.uint8, device="meta")
    assert COLOR_OPERATIONS[name](images, torch.rand(2)).is_meta


@pytest.mark.parametrize(("major_version", "expected"), [(6, "float32"), (7, "float16"), (8, "bfloat16")])
def test_precision_follows_compute_capability(major_version, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major_version, 5))
    assert get_fastest_precision(torch.device("cuda")) == expected


def test_memory_format_is_channels_last_on_cuda_but_not_on_mps():
    assert get_memory_format(torch.device("cuda")) == torch.channels_last
    assert get_memory_format(torch.device("mps")) == torch.contiguous_format


@pytest.mark.parametrize(("method", "optimizer"), [("sda-tcl", "adam"), ("cdac", "sgd"), ("ape", "adam")])
def test_float16_learns_and_reduces_the_loss_scale_after_overflow(method, optimizer):
    overflowing_scale = 2.0**22
    hardware = detect_hardware(None, "float16")
    trainer, task = make_trainer(method, "all", make_color_task(), hardware, optimiser=optimizer, steps=50)
    is_enabled = trainer.learn.scaler.is_enabled()
    trainer.learn.scaler = torch.amp.GradScaler(hardware.device.type, overflowing_scale, enabled=is_enabled)
    trainer.fit()
    assert compute_target_accuracy(trainer, task) >= 0.9
    assert 1 < trainer.learn.scaler.get_scale() < overflowing_scale


# Mocks of the programs that .ci/gpu runs: pytest fails, and `uda-nb benchmark cdac` times out once.
MOCK_PROGRAMS = {
    "python": '[ "$2" != pytest ]',
    "uda-nb": 'echo "$1 $2" >> calls; [ "$2" != cdac ] || [ -e resumed ] || { touch resumed; exit 124; }',
}


def test_gpu_script_continues_after_a_failure_and_resumes_after_a_timeout(tmp_path):
    (tmp_path / ".ci").mkdir()
    script = shutil.copy(Path(__file__).parents[1] / ".ci/gpu", tmp_path / ".ci")
    for name, body in MOCK_PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    timed_out = subprocess.run([script, "precision"], env=environment, capture_output=True)
    assert timed_out.returncode == os.EX_TEMPFAIL
    resumed = subprocess.run([script, "precision"], env=environment, capture_output=True)
    assert resumed.returncode == 1
    assert resumed.stdout.endswith(b"All done.\nFailed: see runs/gpu/tests.log\n")

    calls = (tmp_path / "calls").read_text().splitlines()
    assert {call for call in calls if calls.count(call) > 1} == {"benchmark cdac"}
    assert calls[-1] == "study precision"
