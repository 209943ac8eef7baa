"""`compile=True` changes only the speed of training, and the benchmark's optimized arms."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from test_every_method import SMALL_SETTINGS, make_color_task
from torch import nn

from uda_nb.app.benchmark import compare_with_baselines, format_record
from uda_nb.methods.recipes import Options, resolve_config
from uda_nb.pipeline.fit import create_tuning_strategy, fit, resolve_task_config
from uda_nb.speed import workloads
from uda_nb.training import method as method_module
from uda_nb.training import trainer as trainer_module
from uda_nb.training.trainer import HistoryCallback


def record_losses(method, device, compile, tune="all"):
    """Return a model with batch normalization after six steps, and the losses of each step."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 4, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    settings = SMALL_SETTINGS | {"steps": 6, "optimiser": "sgd"}
    options = Options(
        method, network, tune, size=8, device=device, precision="float32", settings=settings, compile=compile
    )
    task = make_color_task(shot_count=3)
    config = resolve_task_config(task, options)
    tuning = create_tuning_strategy(config, options, task, on_disk=False)
    history = HistoryCallback()
    model = fit(task.read_inputs(tuning.read).build_training_data(), tuning, config, [history])
    return model, history.rows


def test_compiled_backbone_gives_the_same_losses_and_state_dict(monkeypatch):
    """The backend runs the traced graph in PyTorch, because Inductor takes a minute to generate code on a CPU."""
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    compiled_caller = torch.compile(method_module._call_module, backend=record_graph, fullgraph=True)
    monkeypatch.setattr(method_module, "_get_compiled_caller", lambda: compiled_caller)
    monkeypatch.setattr(trainer_module, "BATCH_NORM_WARMUP_STEPS", 3)
    expected_model, expected_losses = record_losses("source-only", "cpu", compile=False)
    assert not graphs
    model, losses = record_losses("source-only", "cpu", compile=True)
    assert len(graphs) == 1  # the changing momentum of batch normalization causes no recompilation
    torch.testing.assert_close(losses, expected_losses)
    torch.testing.assert_close(model.backbone.state_dict(), expected_model.backbone.state_dict())


def test_compile_changes_no_setting_and_skips_a_frozen_backbone():
    assert resolve_config(Options(tune="all", compile=True)) == resolve_config(Options(tune="all"))
    assert not resolve_config(Options(tune="head", compile=True)).build_method().compiles_backbone


@pytest.mark.parametrize(("is_optimized", "expected_dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_fair_baseline_uses_autocast_and_channels_last(is_optimized, expected_dtype, tmp_path, monkeypatch):
    backbone = workloads.make_backbone("digit-cnn")
    outputs = []
    backbone.body[4].register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    monkeypatch.setattr(workloads, "make_backbone", lambda *arguments, **keywords: backbone)
    monkeypatch.setattr(workloads, "printed_digits", partial(workloads.printed_digits, 20))
    arm = workloads.Arm(False, tmp_path, "cpu", "bfloat16", is_optimized)
    workloads.prepare_training(arm, "source-only", "digit-cnn", "tuned", steps=1)()
    assert outputs[0].dtype == expected_dtype
    assert backbone.body[4].weight.is_contiguous(memory_format=torch.channels_last) == is_optimized


def test_stored_records_format_with_and_without_optimized_arms():
    lines = (Path(__file__).parents[1] / "nbs/3_guide/speed.jsonl").read_text().splitlines()
    record = json.loads(lines[0])
    assert f"ratio {record['ratio']:.2f}" in format_record(record)

    seconds = {"ours": [2, 4, 1], "baseline": [8, 8, 8], "fair": [3, 4, 2], "compiled": [1, 1, 1]}
    record.update(compare_with_baselines(seconds, "ours"), compiled=compare_with_baselines(seconds, "compiled"))
    line = format_record(record)
    assert "ratio 4.00 (2.00 to 8.00)" in line
    assert line.endswith("3 s, ratio 1.50 (1.00 to 2.00); ours compiled: 1 s, ratios 8.00 and 3.00")
