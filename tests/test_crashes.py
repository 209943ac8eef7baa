"""An interrupted or failed run loses nothing, and resumes to the same result."""

import errno
import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest
import timm
import torch
from conftest import COMMAND, FAST_FLAGS, FAST_OPTIONS, make_image

from uda_nb import UserError, adapt
from uda_nb.core.hardware import Hardware, detect_hardware
from uda_nb.data.inputs import load_samples
from uda_nb.models.loading import make_backbone
from uda_nb.models.tuning import FeatureExtractor
from uda_nb.training.data_module import DataModule
from uda_nb.training.trainer import Trainer

CHECKPOINT_EVERY_STEP = FAST_OPTIONS | {"checkpoint_seconds": 0}


def assert_same_outputs(directory, expected_directory):
    for name in ("model.safetensors", "predictions.csv"):
        is_identical = (directory / name).read_bytes() == (expected_directory / name).read_bytes()
        assert is_identical, f"{name} differs"


def raise_on_call(monkeypatch, owner, name, call_number, error):
    """Make call `call_number`, counted from 1, of the function `name` of `owner` raise `error`."""
    original = getattr(owner, name)
    call_numbers = itertools.count(1)

    def call_or_raise(*arguments, **options):
        if next(call_numbers) == call_number:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call_or_raise)


def interrupt_adapt(step_number, *arguments, **options):
    """Call `adapt`, and interrupt it at the start of the training step `step_number` of this call."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_call(patch, Trainer, "train_step", step_number, KeyboardInterrupt)
        adapt(*arguments, **options)


def read_checkpoint_step(path):
    return torch.load(path, weights_only=True)["step"] if path.exists() else 0


def read_visible_files(directory):
    return {path: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.mark.parametrize(("stop_signal", "method"), [(signal.SIGKILL, "sda-tcl"), (signal.SIGINT, "cdac")])
def test_command_resumes_after_a_signal(stop_signal, method, source, target, tmp_path, run_cli):
    command = ["adapt", source, target, *FAST_FLAGS, "--steps=20", "--tune=all", f"--method={method}"]
    command += ["--set=checkpoint_seconds=0", "--set=source_batch=4", "--set=target_batch=4"]
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    with subprocess.Popen(
        [*COMMAND, *command, "--out", interrupted],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        while process.poll() is None and read_checkpoint_step(interrupted / "checkpoint-0.pt") <= 10:
            time.sleep(0.02)
        process.send_signal(stop_signal)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGINT)
    assert not (interrupted / "run.json").exists()
    for directory in (interrupted, uninterrupted):
        assert run_cli(*command, "--out", directory)[0] == 0
    assert_same_outputs(interrupted, uninterrupted)


@pytest.mark.parametrize("method", ["anchor", "self-ensembling", "sda-tcl-origin"])
def test_method_and_baseline_resume_exactly(method, source, target, tmp_path):
    options = CHECKPOINT_EVERY_STEP | {"method": method, "steps": 12}
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    for checkpoint_name, expected_step in [("checkpoint-0.pt", 8), ("checkpoint-1.pt", 4)]:
        interrupt_adapt(9, source, target, out=interrupted, **options)
        assert read_checkpoint_step(interrupted / checkpoint_name) == expected_step
    for directory in (interrupted, uninterrupted):
        adapt(source, target, out=directory, **options)
    assert_same_outputs(interrupted, uninterrupted)


def test_feature_extraction_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path))
    extractor = FeatureExtractor(make_backbone(FAST_OPTIONS["backbone"], 224), detect_hardware("cpu"))
    images = load_samples([make_image(0, number) for number in range(20)])
    batch_sizes = []
    extractor.backbone.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    raise_on_call(monkeypatch, Hardware, "run", 2, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        extractor(images)
    assert len(extractor(images).inputs) == 20
    assert batch_sizes == [8, 8, 4]


def test_different_command_changes_no_file(finished_run, source, target, tmp_path):
    expected_files = read_visible_files(finished_run.folder)
    changed_target = shutil.copytree(target, tmp_path / "changed")
    make_image(0, 99).save(changed_target / "NA/photo 0.png")
    for images, options, message in [
        (target, {"seed": 1}, "seed=0; got seed=1"),
        (target, {"lr": 0.1}, "lr=0.001; got lr=0.1"),
        (changed_target, {}, "other images or labels"),
    ]:
        with pytest.raises(UserError, match=f"different run, created with {message}"):
            adapt(source, images, out=finished_run.folder, **FAST_OPTIONS, **options)
    with pytest.raises(UserError, match="holds other files"):
        adapt(source, target, out=changed_target, **FAST_OPTIONS)
    assert read_visible_files(finished_run.folder) == expected_files


def test_concurrent_runs_share_one_cache(source, target, tmp_path, monkeypatch):
    # The session's cache may hold features from batches of other sizes, which round differently.
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path / "reference_cache"))
    reference_run = adapt(source, target, out=tmp_path / "reference", **FAST_OPTIONS)
    environment = os.environ | {"UDA_NB_CACHE": str(tmp_path / "cache")}
    directories = [tmp_path / "first", tmp_path / "second"]
    command = [*COMMAND, "adapt", source, target, *FAST_FLAGS]
    processes = [subprocess.Popen([*command, "--out", directory], env=environment) for directory in directories]
    assert [process.wait() for process in processes] == [0, 0]
    for directory in directories:
        assert_same_outputs(directory, reference_run.folder)


def test_full_disk_keeps_the_last_checkpoint(finished_run, source, target, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes
    written_paths = []

    def fail_tenth_write(path, content):
        written_paths.append(path)
        if len(written_paths) == 10:  # after command.json and eight checkpoints
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(Path, "write_bytes", fail_tenth_write)
        adapt(source, target, out=tmp_path, **CHECKPOINT_EVERY_STEP)
    assert written_paths[-1].suffix == ".part" and not written_paths[-1].exists()
    assert read_checkpoint_step(tmp_path / "checkpoint-0.pt") == 8
    adapt(source, target, out=tmp_path, **CHECKPOINT_EVERY_STEP)
    assert_same_outputs(tmp_path, finished_run.folder)


def test_full_cache_raises_a_user_error(finished_run, monkeypatch):
    connect = sqlite3.connect

    def connect_with_page_limit(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_with_page_limit)
    with pytest.raises(UserError, match="disk is full"):
        finished_run.predict([make_image(0, 12345 + number) for number in range(100)])


def test_non_finite_loss_keeps_the_last_checkpoint(source, target, tmp_path, monkeypatch):
    make_batch = DataModule.batch

    def make_batch_with_nan(data_module, views):
        batch = make_batch(data_module, views)
        if data_module.step == 5:
            batch.labelled.fill_(torch.nan)
        return batch

    monkeypatch.setattr(DataModule, "batch", make_batch_with_nan)
    with pytest.raises(UserError, match="non-finite by step 6"):
        adapt(source, target, out=tmp_path, **CHECKPOINT_EVERY_STEP)
    checkpoint = torch.load(tmp_path / "checkpoint-0.pt", weights_only=True)
    assert checkpoint["step"] == 5
    assert all(tensor.isfinite().all() for tensor in checkpoint["method"].values())


def test_output_directory_is_reusable_after_a_failed_download(source, target, tmp_path, monkeypatch):
    raise_on_call(monkeypatch, timm, "create_model", 1, ConnectionError("Name or service not known\nand much more"))
    with pytest.raises(UserError, match=r"needs the network. \(Name or service not known\)"):
        adapt(source, target, out=tmp_path)
    assert adapt(source, target, out=tmp_path, **FAST_OPTIONS | {"steps": 2}).classes


def test_method_with_frozen_parameters_saves_checkpoints_under_sgd(source, target, tmp_path):
    run = adapt(source, target, out=tmp_path, method="self-ensembling", optimiser="sgd", **FAST_OPTIONS | {"steps": 2})
    assert run.summary["steps"] == 2
