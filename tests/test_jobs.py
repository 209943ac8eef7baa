"""A study gives the same records with several jobs, and survives the death of a worker or of its parent."""

import json
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import timm
import torch
from conftest import FAST_OPTIONS, write_class_directories
from joblib.externals.loky import BrokenProcessPool

from uda_nb import UserError
from uda_nb.app import execution
from uda_nb.app.grids import STUDIES, grid
from uda_nb.app.studies import run_study
from uda_nb.app.workers import Call, assign_devices, limit_threads, run_calls
from uda_nb.core.hardware import detect_hardware
from uda_nb.data.benchmarks import BENCHMARKS
from uda_nb.methods.registry import METHODS
from uda_nb.training.trainer import DivergenceError

# The method kills its process once, at step 3 of the first trial that gets there, if the file `crash` exists.
PLUGIN = """
import os
from contextlib import suppress
from dataclasses import dataclass

from uda_nb.app.grids import grid, register_study
from uda_nb.data.benchmarks import register_dataset
from uda_nb.methods.entropy import Ent
from uda_nb.methods.registry import register


@dataclass(eq=False)
class Crashing(Ent):
    def refresh(self, feed):
        if feed.step == 3:
            with suppress(FileNotFoundError):
                os.remove("crash")
                os.kill(os.getpid(), 9)


register("crashing", Crashing)
register_dataset("shop", "photos")
shared = dict(backbone="local-dir:backbone", size=32, overrides=dict(steps=6, checkpoint_seconds=0))
register_study("mine", grid("shop", [("studio", "phone"), ("phone", "studio")], ["crashing", "dann"], 2, **shared))
"""


def read_results(path):
    """The records in `path`, without the keys that depend on time, in a fixed order."""
    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return sorted(json.dumps({**record, "time": None, "train_seconds": None}) for record in records)


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "photos/studio")
    write_class_directories(tmp_path / "photos/phone", dim=True)
    timm.models._hub.save_for_hf(timm.create_model(FAST_OPTIONS["backbone"]), "backbone", safe_serialization=True)
    Path("plugin.py").write_text(PLUGIN)
    yield
    METHODS.pop("crashing", None)
    STUDIES.pop("mine", None)
    BENCHMARKS.pop("shop", None)


def test_two_jobs_survive_a_killed_worker_and_give_the_records_of_one(plugin_directory, run_cli):
    command = ["study", "mine", "--plugin", "plugin.py", "--device", "cpu"]
    children = set(psutil.Process().children())
    with limit_threads(2):
        assert run_cli(*command, "--results", "serial")[0] == 0
        Path("crash").touch()
        assert run_cli(*command, "--results", "parallel", "--jobs", 2)[0] == 0
    assert not Path("crash").exists()
    assert len(read_results("serial/mine.jsonl")) == 8
    assert read_results("parallel/mine.jsonl") == read_results("serial/mine.jsonl")
    assert not list(Path("parallel").glob("checkpoint*"))
    new_children = set(psutil.Process().children()) - children
    assert all("resource_tracker" in " ".join(child.cmdline()) for child in new_children)


def test_worker_of_a_script_without_a_main_guard_exits_when_its_parent_is_killed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time\n"
        "from uda_nb.app.workers import Call, Worker\n"
        "worker = Worker(None, set())\n"
        "worker.submit(Call(lambda device: (print(os.getpid(), flush=True), time.sleep(300)), None)).result()\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 20
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.05)
        worker.kill()


class InProcessWorker:
    task_key = None

    def submit(self, call):
        self.task_key = call.task_key
        future = Future()
        try:
            future.set_result(call.function(None))
        except BrokenProcessPool as error:
            future.set_exception(error)
        return future


def test_call_that_always_kills_its_worker_does_not_stop_the_others():
    def kill_worker(device):
        raise BrokenProcessPool

    calls = [Call(kill_worker, "A"), Call(lambda device: "done", "A")]
    assert list(run_calls(calls, [InProcessWorker()])) == [(calls[0], None), (calls[1], "done")]
    assert calls[0].attempt_count == 2


def test_every_cell_runs_one_seed_before_any_runs_a_second(tmp_path, monkeypatch):
    seeds = []

    def diverge(pending, *_):
        seeds.append(pending.trial.seed)
        return "diverged"

    monkeypatch.setattr(execution, "_train_trial", diverge)
    study = grid("demo", [("printed", "handwritten"), ("handwritten", "printed")], ["dann", "ent"], seeds=2)
    with pytest.raises(UserError, match="8 trials have no record. First, printed→handwritten dann, seed 0 diverged"):
        run_study("study", study, tmp_path)
    assert seeds == [0, 0, 0, 0, 1, 1, 1, 1]


def test_jobs_take_the_named_or_visible_gpus_in_turn(monkeypatch):
    hardware = detect_hardware("cpu")
    gpu = type(hardware)(torch.device("cuda"), "bfloat16", hardware.accelerator)
    monkeypatch.setattr("uda_nb.app.workers.detect_hardware", lambda name: hardware if name == "cpu" else gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert assign_devices(None, None) == [None]
    assert assign_devices(None, 4) == ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]
    assert assign_devices("cuda:1", 2) == ["cuda:1", "cuda:1"]
    assert assign_devices("cuda:0, cuda:2", None) == ["cuda:0", "cuda:2"]
    with pytest.raises(UserError, match="differ in type or precision"):
        assign_devices("cuda:0,cpu", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--jobs 1 --device cpu,cpu", "jobs=1 must be an integer of at least 2"),
        ("--task amazon:mars", "No trial has task='amazon:mars'. Choose from: 'amazon:webcam', "),
        ("--method dann --seed 0 --seed 9", "No trial with method='dann' has seed='9'"),
        ("--dataset visda", "No trial has dataset='visda'"),
        ("--where shot=1", "the nearest is 'shots'"),
        ("--where shots", "--where takes NAME=VALUE"),
    ],
)
def test_invalid_study_flag_is_reported(flags, message, run_cli, tmp_path):
    status, output = run_cli("study", "sda-tcl-table1", "--results", tmp_path, *flags.split())
    assert status == 1
    assert message in output


def test_study_forecasts_its_time_once_and_passes_compile_to_its_trials(run_cli, tmp_path, monkeypatch):
    compile_flags = []
    messages = []

    def run_timed_steps(trial, device, precision, checkpoint, log, callbacks, compile):
        compile_flags.append(compile)
        trainer = SimpleNamespace(feed=SimpleNamespace(step=0))
        for callback in callbacks:
            callback.before_fit(trainer)
            for trainer.feed.step in range(1, 20):
                clock = SimpleNamespace(monotonic=lambda: 2.0 * trainer.feed.step)
                monkeypatch.setattr(execution, "time", clock)
                callback.after_step(trainer, {})
        raise DivergenceError

    monkeypatch.setattr(execution, "run_trial", run_timed_steps)
    monkeypatch.setattr(execution.errors.log, "log", lambda level, text, *values: messages.append(text % values))
    trials = grid("demo", [("printed", "handwritten")], ["ent"], seeds=2, overrides={"steps": 1800})
    monkeypatch.setitem(STUDIES, "mine", lambda scale: trials)
    run_cli("study", "mine", "--results", tmp_path, "--compile")
    assert messages == ["At this speed, the study will take about 2.0 h."]
    assert compile_flags == [True, True]
