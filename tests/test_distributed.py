"""Two processes on the loopback interface. Run as a script, this file is one of them."""

import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import COMMAND, FAST_FLAGS, FAST_OPTIONS, skip_report_figures
from test_every_method import SOURCE_METHODS, make_color_samples, make_trainer

from uda_nb import adapt, load
from uda_nb.core.hardware import detect_hardware
from uda_nb.data.tasks import Task
from uda_nb.models.loading import make_backbone
from uda_nb.models.tuning import FeatureExtractor
from uda_nb.training.trainer import Callback

TUNE_BY_METHOD = {"sda-tcl": "all", "cdac": "all", "anchor": "head", "mcd": "head"}
RESUMED_METHODS = ["sda-tcl", "cdac"]
OPTIONS = FAST_OPTIONS | {"steps": 24, "lr": 0.01, "source_batch": 12, "target_batch": 12}
INTERRUPTED_STEP = 14  # after the warm-up
TIMEOUT_SECONDS = 300


def train_three_steps(method):
    """The state after SGD on batches that two processes cannot halve, and the number of rows that the backbone saw."""
    task = Task(make_color_samples(18), make_color_samples(30, dim=True), make_color_samples(3, dim=True))
    hardware = detect_hardware("cpu", "float32")
    trainer, _ = make_trainer(method, "all", task, hardware, steps=3, optimiser="sgd", lr=1e-3, target_batch=11)
    batch_sizes = []
    trainer.backbone.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    return trainer.fit().method.state_dict(), sum(batch_sizes)


class SaveStateCallback(Callback):
    def __init__(self, path):
        self.path = path

    def after_fit(self, trainer):
        trainer.feed.features("target")  # inference synchronizes the batch norm statistics
        torch.save(trainer.method.state_dict(), self.path)


class InterruptCallback(Callback):
    def after_step(self, trainer, losses):
        if trainer.feed.step == INTERRUPTED_STEP:
            trainer.hardware.accelerator.wait_for_everyone()
            raise InterruptedError


def run_worker(source, target, output_directory):
    from offline import use_random_weights

    use_random_weights()
    skip_report_figures()
    rank = os.environ["RANK"]
    torch.save({method: train_three_steps(method) for method in SOURCE_METHODS}, output_directory / f"steps-{rank}.pt")
    extractor = FeatureExtractor(make_backbone("digit-cnn"), detect_hardware("cpu"))
    assert len(extractor(make_color_samples(1)).inputs) == 1  # one process gets an empty shard

    for method, tune in TUNE_BY_METHOD.items():
        callback = SaveStateCallback(output_directory / f"{method}-{rank}.pt")
        adapt(source, target, out=output_directory / method, method=method, tune=tune, callbacks=[callback], **OPTIONS)
    for method in RESUMED_METHODS:
        options = OPTIONS | {"method": method, "tune": TUNE_BY_METHOD[method], "checkpoint_seconds": 0}
        run_directory = output_directory / f"{method}-resumed"
        with pytest.raises(InterruptedError):
            adapt(source, target, out=run_directory, callbacks=[InterruptCallback()], **options)
        adapt(source, target, out=run_directory, **options)


def read_predictions(run_directory):
    return pd.read_csv(run_directory / "predictions.csv", keep_default_na=False, dtype=str)


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_processes_match_one_process_and_resume(source, target, port, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run([sys.executable, *launch, __file__, source, target, tmp_path], check=True, timeout=TIMEOUT_SECONDS)
    for method, (state, row_count) in torch.load(tmp_path / "steps-1.pt").items():
        expected_state, total_row_count = train_three_steps(method)
        torch.testing.assert_close(state, expected_state, msg=f"{method} trains differently on two processes")
        assert 0.5 <= row_count / total_row_count < 0.6
    for method in TUNE_BY_METHOD:
        states = [torch.load(tmp_path / f"{method}-{rank}.pt") for rank in (0, 1)]
        torch.testing.assert_close(*states, atol=0, rtol=0)
        stored = read_predictions(tmp_path / method)
        assert list(stored.label) == list(load(tmp_path / method).predict(target).label)
        assert (stored.label == [Path(path).parent.name for path in stored.path]).mean() > 0.6, method
    for method in RESUMED_METHODS:
        expected_weights = (tmp_path / method / "model.safetensors").read_bytes()
        assert (tmp_path / f"{method}-resumed/model.safetensors").read_bytes() == expected_weights


def test_accelerate_runs_a_command_on_two_machines(source, target, port, tmp_path):
    """Each machine is a launcher with its own cache. With no GPU visible, --multi_gpu starts CPU processes."""
    launch = f"--multi_gpu --num_machines=2 --num_processes=2 --main_process_ip=127.0.0.1 --main_process_port={port}"
    command = [COMMAND[1], "adapt", source, target, "--out", tmp_path / "run", *FAST_FLAGS]
    launchers = [
        subprocess.Popen(
            [sys.executable, "-m", "accelerate.commands.launch", *launch.split(), f"--machine_rank={rank}", *command],
            env=os.environ | {"UDA_NB_CACHE": str(tmp_path / f"cache-{rank}")},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        outputs = [launcher.communicate(timeout=TIMEOUT_SECONDS)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert ["Labelled 18 images" in output for output in outputs] == [True, False]
    for rank in (0, 1):
        (cache_path,) = tmp_path.glob(f"cache-{rank}/features/*.sqlite")
        with closing(sqlite3.connect(cache_path)) as cache:
            assert cache.execute("SELECT COUNT(*) FROM rows").fetchone() == (18,)  # half of all the images
    assert list(read_predictions(tmp_path / "run").label) == list(load(tmp_path / "run").predict(target).label)


if __name__ == "__main__":
    run_worker(*map(Path, sys.argv[1:]))
