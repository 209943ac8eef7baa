"""The int8 backend, prediction without torch, memory use during training, and the cache's size limit."""

import os
import platform
import shutil
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import FAST_OPTIONS, make_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from uda_nb import UserError, adapt, load
from uda_nb.components.ood_detection import OODDetector
from uda_nb.core.errors import warn_pytorch_fallback
from uda_nb.core.hardware import detect_hardware
from uda_nb.data import cache
from uda_nb.data.decoding import load_pixels
from uda_nb.data.images import Preprocessing
from uda_nb.data.inputs import load_samples
from uda_nb.models.backends import InferenceBackend, create_onnx_session
from uda_nb.models.int8 import Int8Linear, convert_through_template, convert_to_onnx
from uda_nb.models.loading import make_backbone
from uda_nb.models.model import Head, HeadConfig, ProbabilityHead
from uda_nb.models.tuning import make_int8_backend, measure_quantization_error

VIT_OPTIONS = {**FAST_OPTIONS, "backbone": "test_vit.r160_in1k"}


def read_confidences(path):
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=2, encoding="utf-8-sig")


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(-4, 4, width=32), min_size=1, max_size=9))
def test_quantized_weights_cannot_overflow_a_16_bit_sum(row):
    layer = nn.Linear(len(row), 2).requires_grad_(False)
    layer.weight.copy_(torch.tensor([row, row[::-1]]))
    quantized = Int8Linear(layer, layer.weight.abs().amax(0))
    weights = quantized.weights.long()
    assert (255 * (weights[:-1] + weights[1:]).abs() <= torch.iinfo(torch.int16).max).all()
    restored = (weights * quantized.steps).T * quantized.unsmoothing
    assert ((restored - layer.weight).abs() <= 0.51 * quantized.steps[:, None] * quantized.unsmoothing).all()


@pytest.mark.parametrize("out_features", [8, 128])  # with and without token scaling
def test_onnx_runtime_matches_the_simulation_on_the_largest_inputs(out_features):
    generator = torch.Generator().manual_seed(0)
    layer = nn.Linear(64, out_features).requires_grad_(False)
    layer.weight.uniform_(0, 1, generator=generator)
    layer.bias.uniform_(1, 2, generator=generator)
    quantized = Int8Linear(layer, layer.weight.amax(0))
    inputs = torch.full((1, 5, 64), 3.0)  # every value is quantized to 255
    session = create_onnx_session(convert_to_onnx(quantized, inputs, "inputs", ["outputs"]))
    (outputs,) = session.run(None, {"inputs": inputs.numpy()})
    np.testing.assert_allclose(outputs, quantized(inputs), rtol=1e-5)
    np.testing.assert_allclose(outputs, layer(inputs), rtol=0.01)


@pytest.fixture(scope="module")
def int8_run(source, target, tmp_path_factory):
    return adapt(source, target, out=tmp_path_factory.mktemp("int8"), **VIT_OPTIONS)


def test_int8_run_reproduces_its_predictions_without_importing_torch(int8_run, target, tmp_path):
    assert int8_run.summary["hardware"].endswith("int8")
    command = [sys.executable, "-X", "importtime", "-c", "from uda_nb.app.cli import main; main()"]
    environment = {**os.environ, "UDA_NB_CACHE": str(tmp_path / "cache")}
    output_path = tmp_path / "predictions.csv"
    for arguments in (["predict", int8_run.folder, target, "--out", output_path], ["verdict", int8_run.folder]):
        result = subprocess.run([*command, *arguments], capture_output=True, text=True, env=environment)
        assert "numpy" in result.stderr
        assert " torch" not in result.stderr
        assert "Traceback" not in result.stderr
    expected = read_confidences(int8_run.folder / "predictions.csv")
    assert np.allclose(read_confidences(output_path), expected, atol=1e-5)


@pytest.mark.parametrize("baseline", [False, True])
def test_int8_probabilities_are_close_to_float32(int8_run, target, baseline):
    float32_probabilities = load(int8_run.folder, precision="float32").predict_proba(target, baseline)
    int8_probabilities = load(int8_run.folder).predict_proba(target, baseline)
    assert 0 < (float32_probabilities - int8_probabilities).abs().max().max() < 0.1


def test_int8_features_do_not_depend_on_the_batch(int8_run, monkeypatch, tmp_path):
    backbone = int8_run.model().backbone
    backend = make_int8_backend(backbone, backbone.int8_graph)
    images = [make_image(0, 50), Image.new("RGB", (9, 9), "white"), make_image(1, 50)]
    batched_features = backend.extract(load_samples(images)).features
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path))
    assert np.array_equal(backend.extract(load_samples(images[2:])).features, batched_features[2:])


def test_int8_run_gives_no_label_to_a_missing_file(int8_run, tmp_path):
    assert int8_run.predict([tmp_path / "missing.png"]).label.isna().all()


@pytest.fixture
def near_duplicates():
    images = [np.array(make_image(0, 0)) for _ in range(6)]
    for index, pixels in enumerate(images):
        pixels[20, 4 * index : 4 * index + 3] += 9
    return images


@pytest.mark.parametrize(("offset", "expected_row_count"), [(1, 1), (20, 5)])
def test_int8_check_runs_float32_on_one_image_unless_its_error_is_large(offset, expected_row_count, tmp_path):
    run_float32 = Mock(side_effect=lambda pixels: pixels.mean(axis=(1, 2), dtype="float32"))
    reference = InferenceBackend(f"{tmp_path} float32", Preprocessing(8, 8), 3, 8, run_float32)
    quantized = replace(reference, key=f"{tmp_path} int8", run=lambda pixels: run_float32.side_effect(pixels) + offset)
    images = load_samples([Image.new("RGB", (8, 8), (value,) * 3) for value in range(0, 125, 25)])
    assert measure_quantization_error(quantized, reference, images, on_disk=False) == pytest.approx(offset / 50)
    assert sum(len(call.args[0]) for call in run_float32.call_args_list) == expected_row_count


def test_explicit_int8_is_refused_before_training_when_inaccurate(source, near_duplicates, tmp_path):
    with pytest.raises(UserError, match="differ too little for int8 .* precision='int8'"):
        adapt(source, near_duplicates, out=tmp_path, precision="int8", **VIT_OPTIONS)
    assert not (tmp_path / "command.json").exists()


def test_explicit_int8_is_refused_before_training_for_features(tmp_path):
    with pytest.raises(UserError, match="frozen vision transformer"):
        adapt((np.eye(4), list("abcd")), np.eye(4) + 0.1, out=tmp_path, precision="int8", device="cpu")
    assert not (tmp_path / "command.json").exists()


def test_head_template_is_reused_for_other_weights_and_prototype_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path))
    export = Mock(wraps=torch.onnx.export)
    monkeypatch.setattr(torch.onnx, "export", export)
    features = torch.randn(7, 8, generator=torch.Generator().manual_seed(0))
    # The first head's buffers are all equal, so its template would be wrong if the exporter merged equal tensors.
    cases = [(30, 0.1, 1), (50, 0.5, 1)]
    for prototype_count, max_value, expected_export_count in cases:
        detector = OODDetector(8, 3, prototype_count)
        for buffer in filter(torch.is_floating_point, detector.buffers()):
            buffer.uniform_(0.1, max_value)
        head = ProbabilityHead(Head(HeadConfig(8, 3, embedding=4)), detector)
        graph = convert_through_template(head, features[:2], "features", ["probabilities"])
        (probabilities,) = create_onnx_session(graph).run(None, {"features": features.numpy()})
        np.testing.assert_allclose(probabilities, head(features).detach(), atol=1e-5)
        assert export.call_count == expected_export_count


def test_int8_run_whose_baseline_is_its_model_reproduces_its_predictions(source, target, tmp_path):
    run = adapt(source, target, out=tmp_path, method="source-only", **VIT_OPTIONS)
    expected = read_confidences(tmp_path / "predictions.csv")
    assert np.allclose(run.predict(target).confidence, expected, atol=1e-5)
    assert np.allclose(run.predict(target, baseline=True).confidence, expected, atol=1e-5)


def test_int8_falls_back_when_quantization_error_exceeds_tolerance(source, near_duplicates, tmp_path):
    run = adapt(source, near_duplicates, out=tmp_path, **VIT_OPTIONS)
    assert not run.summary["hardware"].endswith("int8")
    assert not (tmp_path / "int8").exists()


def test_int8_is_rejected_for_an_unsupported_backbone(finished_run, source, target, tmp_path):
    with pytest.raises(UserError, match="frozen vision transformer"):
        adapt(source, target, out=tmp_path / "run", precision="int8", **FAST_OPTIONS)
    with pytest.raises(UserError, match="not trained in int8"):
        load(finished_run.folder, precision="int8")


def test_truncated_int8_graph_is_rejected(int8_run, target, tmp_path):
    run_directory = shutil.copytree(int8_run.folder, tmp_path / "copy")
    graph_path = run_directory / "int8/features.onnx"
    graph_path.write_bytes(graph_path.read_bytes()[:-9])
    with pytest.raises(UserError, match="features.onnx"):
        load(run_directory).predict(target)


@pytest.fixture
def missing_onnxruntime(int8_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    warn_pytorch_fallback.cache_clear()


def test_adapt_without_onnxruntime_uses_pytorch(missing_onnxruntime, source, target, tmp_path, caplog):
    run = adapt(source, target, out=tmp_path, **VIT_OPTIONS)
    assert not run.summary["hardware"].endswith("int8") and not (tmp_path / "int8").exists()
    assert run.predict(target).label.notna().all()
    assert caplog.text.count("onnxruntime is not installed") == 1


def test_int8_run_works_without_onnxruntime(missing_onnxruntime, int8_run, target, tmp_path, caplog):
    run = load(shutil.copytree(int8_run.folder, tmp_path / "copy"))
    expected = read_confidences(run.folder / "predictions.csv")
    assert np.allclose(run.predict(target).confidence, expected, atol=0.1)
    assert caplog.text.count("onnxruntime is not installed") == 1
    assert run.evaluate(target)["accuracy"] > 90
    shots = [(path, path.parent.name) for path in sorted(target.glob("*/photo 0.png"))]
    refined = run.refine(tmp_path / "refined", shots)
    assert refined.predict(target).label.notna().all() and not (refined.folder / "int8").exists()
    assert caplog.text.count("onnxruntime is not installed") == 1


def test_int8_precision_without_onnxruntime_is_an_error(missing_onnxruntime, int8_run, source, target, tmp_path):
    with pytest.raises(UserError, match="needs onnxruntime"):
        adapt(source, target, out=tmp_path, precision="int8", **VIT_OPTIONS)
    with pytest.raises(UserError, match="needs onnxruntime"):
        load(int8_run.folder, precision="int8")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is configured")
def test_freed_memory_is_released_after_training_and_loading(source, target, tmp_path):
    options = {**FAST_OPTIONS, "steps": 2, "tune": "all"}
    code = f"""
import numpy, psutil, offline, uda_nb
offline.use_random_weights()
run = uda_nb.adapt({str(source)!r}, {str(target)!r}, out={str(tmp_path)!r}, **{options})
uda_nb.load(run.folder).predict({str(target)!r})
block = numpy.ones(50_000_000)
later_block = numpy.ones(1_000_000)  # keeps the first block away from the top of the heap
before = psutil.Process().memory_info().rss
del block
print(before - psutil.Process().memory_info().rss)
"""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=os.path.dirname(__file__), capture_output=True, check=True
    )
    assert int(result.stdout) > 390e6


def run_backward_pass(backbone, pixels):
    """Backpropagate through `backbone`, and return the number of activation values that autograd stored."""
    stored_counts = []

    def record_tensor(tensor):
        if len(tensor) == len(pixels):
            stored_counts.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        detect_hardware("cpu", "float32").run(backbone.train(), pixels).square().sum().backward()
    return sum(stored_counts)


def test_checkpointed_resnet_has_the_same_gradients_and_stores_less():
    pixels = 255 * torch.rand(4, 3, 64, 64)
    checkpointed = make_backbone("resnet18", 64, pretrained=False)
    reference = deepcopy(checkpointed)
    reference.traits = replace(reference.traits, checkpointed_forward=None)
    assert run_backward_pass(checkpointed, pixels) < 0.6 * run_backward_pass(reference, pixels)
    torch.testing.assert_close(checkpointed.state_dict(), reference.state_dict())
    for parameter, expected in zip(checkpointed.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad)


def test_cache_eviction_does_not_break_a_running_job(source, target, run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path))
    monkeypatch.setenv("UDA_NB_CACHE_GB", "0.005")
    (tmp_path / "notes.txt").write_text("an unrelated file")
    preprocessing = Preprocessing(256, 256)
    all_indices = np.arange(18)
    source_pixels = load_pixels(load_samples(source), preprocessing).inputs  # 3.5 MB
    expected = source_pixels[all_indices]

    later_time = cache.time.time() + 2 * cache.IN_USE_SECONDS
    monkeypatch.setattr(cache.time, "time", lambda: later_time)
    target_pixels = load_pixels(load_samples(target), preprocessing).inputs
    assert sum(cache.get_cache_file_sizes().values()) < 5e6
    assert all(map(target_pixels.cache.has, target_pixels.keys))
    assert not source_pixels.cache.has(source_pixels.keys[0])
    assert np.array_equal(source_pixels[all_indices], expected)

    assert "7 MB of pixels" in run_cli("cache")[1]
    assert " 0 MB of pixels" in run_cli("cache", "--clear")[1]
    assert np.array_equal(source_pixels[all_indices], expected)
    assert (tmp_path / "notes.txt").exists()


def test_invalid_cache_limit_is_rejected(run_cli, monkeypatch):
    monkeypatch.setenv("UDA_NB_CACHE_GB", "lots")
    assert "must be a number" in run_cli("cache")[1]
