"""`adapt(model=...)`: a user's classifier goes in, and comes back in its own architecture."""

import json
import shutil
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from conftest import CLASSES
from PIL import Image
from torch import nn
from torchvision import transforms

from uda_nb import UserError, adapt, load
from uda_nb.models.classifiers import create_initial_head, load_classifier, read_classes
from uda_nb.storage.weights import export_state_dict

MODEL_CLASSES = [CLASSES[2], CLASSES[0], CLASSES[1]]  # not sorted
QUICK = {"teacher": "none", "steps": 5, "device": "cpu", "precision": "float32"}
QUICK_FLAGS = ["--set", "teacher=none", "--steps", 5, "--device", "cpu", "--precision", "float32"]
IMAGENET_NORMALIZATION = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.fixture(autouse=True)
def seed_weights():
    torch.manual_seed(0)


def make_network(logit_count=3, bias=True, activation=nn.Identity):
    layers = [nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(36, logit_count, bias), activation())


def adapt_network(network, target, out, source=None, classes=MODEL_CLASSES, **options):
    return adapt(source, target, out=out, model=network, classes=classes, size=16, **{**QUICK, **options})


def make_transform(size, resize):
    steps = [transforms.Resize(resize), transforms.CenterCrop(size), transforms.ToTensor(), IMAGENET_NORMALIZATION]
    return transforms.Compose(steps)


@torch.no_grad()
def run_network(network, transform, run, target):
    """The outputs of `network` for the images of `target`, in the order of `predict`, computed without uda_nb."""
    outputs = network.eval()(torch.stack([transform(Image.open(path)) for path in run.predict(target).path]))
    return getattr(outputs, "logits", outputs)


def assert_same_probabilities(network, transform, run, target):
    expected = run.predict_proba(target)
    assert list(expected.columns) == MODEL_CLASSES
    np.testing.assert_allclose(run_network(network, transform, run, target).softmax(1), expected, atol=2e-3)
    assert np.abs(expected - run.predict_proba(target, baseline=True)).max(axis=None) > 0.02


def test_timm_directory_makes_the_round_trip_on_the_command_line(target, tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr(timm, "create_model", timm.models.create_model)  # without the tests' random weights
    overlay = {"input_size": (3, 32, 32), "crop_pct": 0.9}
    network = timm.create_model("test_resnet", num_classes=3, zero_init_last=False, pretrained_cfg_overlay=overlay)
    timm.models._hub.save_for_hf(network, tmp_path / "old", {"label_names": MODEL_CLASSES}, safe_serialization=True)
    model = f"local-dir:{tmp_path / 'old'}"
    assert run_cli("adapt", target, "--model", model, "--out", tmp_path / "run", *QUICK_FLAGS)[0] == 0
    from_weights = load_classifier(tmp_path / "old" / "model.safetensors", MODEL_CLASSES, architecture=model)
    assert from_weights.backbone.preprocessing.resize == 35
    shutil.rmtree(tmp_path / "old")

    assert run_cli("predict", tmp_path / "run", target, "--out", tmp_path / "labels.csv")[0] == 0
    assert run_cli("export", tmp_path / "run", "--out", tmp_path / "new.safetensors")[0] == 0
    run = load(tmp_path / "run", precision="float32")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    baseline_probabilities = run_network(network, transform, run, target).softmax(1)
    np.testing.assert_allclose(baseline_probabilities, run.predict_proba(target, baseline=True), atol=1e-4)
    network.load_state_dict(safetensors.torch.load_file(tmp_path / "new.safetensors"))
    assert_same_probabilities(network, transform, run, target)


def test_torchvision_weights_make_the_round_trip(target, tmp_path):
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    with torch.no_grad():  # with their initial statistics, the batch norm layers give nearly constant features
        for _ in range(30):
            network(torch.randn(2, 3, 32, 32))
    torch.save(network.state_dict(), tmp_path / "old.pt")
    (tmp_path / "classes.txt").write_text("\n".join(MODEL_CLASSES), encoding="utf-8")
    description = {"architecture": "torchvision:shufflenet_v2_x0_5", "preprocessing": '{"size": 32, "resize": 37}'}
    run = adapt(
        None,
        target,
        out=tmp_path / "run",
        model=tmp_path / "old.pt",
        classes=tmp_path / "classes.txt",
        **description,
        **QUICK,
    )
    run.export(tmp_path / "new.safetensors")
    network.load_state_dict(safetensors.torch.load_file(tmp_path / "new.safetensors"))
    assert_same_probabilities(network, make_transform(32, 37), run, target)


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_hugging_face_directory_makes_the_round_trip(tune, target, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, id2label=dict(enumerate(MODEL_CLASSES)), **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "model")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.4] * 3)
    processor.save_pretrained(tmp_path / "model")
    run = adapt(None, target, out=tmp_path / "run", model=f"local-dir:{tmp_path / 'model'}", tune=tune, **QUICK)
    assert str(tmp_path) not in (run.folder / "model.json").read_text()

    (tmp_path / "model" / "model.safetensors").unlink()
    run.export(tmp_path / "model" / "model.safetensors")
    network, info = transformers.ViTForImageClassification.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(info.values())
    from_weights = load_classifier(
        tmp_path / "model/model.safetensors", MODEL_CLASSES, f"local-dir:{tmp_path / 'model'}"
    )
    assert from_weights.backbone.preprocessing == run.model().backbone.preprocessing
    network.load_state_dict(safetensors.torch.load_file(tmp_path / "model" / "model.safetensors"))
    assert_same_probabilities(network, lambda image: processor(image, return_tensors="pt").pixel_values[0], run, target)


@pytest.mark.parametrize(("method", "tune"), [("distill", "head"), ("distill", "last-1"), ("shot", "all")])
def test_module_is_not_modified_and_comes_back_from_a_loaded_run(method, tune, target, tmp_path):
    network = make_network()
    original = deepcopy(network)
    settings = {"steps": 5, "lr": 0.05, "size": 16} if method == "shot" else {**QUICK, "size": 16}
    adapt(None, target, out=tmp_path, model=network, classes=MODEL_CLASSES, method=method, tune=tune, **settings)
    assert network.training and repr(network) == repr(original)
    torch.testing.assert_close(network.state_dict(), original.state_dict(), rtol=0, atol=0)

    run = load(tmp_path, backbone=make_network(), precision="float32")
    torch.testing.assert_close(run.to_module(baseline=True).state_dict(), original.state_dict(), rtol=0, atol=0)
    assert_same_probabilities(run.to_module(), make_transform(16, 18), run, target)
    assert torch.equal(run.to_module()[3].weight, original[3].weight) == (tune == "head")
    with pytest.raises(UserError, match="your own module"):
        load(tmp_path).to_module()


def test_single_logit_with_sigmoid_and_no_bias_makes_the_round_trip(target, tmp_path):
    run = adapt_network(make_network(1, False, nn.Sigmoid), target, tmp_path, classes=["good", "bad"])
    probabilities = run_network(run.to_module(), make_transform(16, 18), run, target)
    np.testing.assert_allclose(probabilities[:, 0], run.predict_proba(target)["bad"], atol=1e-4)


def test_partly_trained_run_stores_one_backbone_and_its_updates(source, target, tmp_path):
    options = {"backbone": make_network(), "size": 16, "tune": "last-1", "steps": 4, "method": "dann"}
    run = adapt(source, target, out=tmp_path / "run", **options)
    keys = safetensors.torch.load_file(run.folder / "model.safetensors").keys()
    assert {key for key in keys if key.endswith("body.0.weight")} == {"backbone.body.0.weight"}
    assert {"backbone_update.body.5.weight", "baseline_backbone_update.body.5.weight"} <= keys
    written = np.loadtxt(run.folder / "predictions.csv", delimiter=",", usecols=2, skiprows=1, encoding="utf-8")
    np.testing.assert_allclose(run.predict(target).confidence, written, atol=1e-4)
    refined = run.refine(tmp_path / "refined", target)
    np.testing.assert_allclose(refined.predict_proba(source, baseline=True), run.predict_proba(source), atol=1e-5)


def test_next_run_and_refine_compare_with_the_deployed_model(source, target, tmp_path):
    first = adapt_network(make_network(), target, tmp_path / "1", teacher="test_resnet.r160_in1k")
    second = adapt(None, source, out=tmp_path / "2", model=first, **QUICK)
    assert second.summary["baseline"] == "your model"
    shots = (list(target.glob("*/photo 0.png")), [path.parent.name for path in target.glob("*/photo 0.png")])
    refined = load(second.folder, backbone=make_network()).refine(tmp_path / "3", shots)
    assert refined.summary["read"] == {"target": 18, "shots": 3}
    for run in (second, refined):
        torch.testing.assert_close(run.to_module(baseline=True).state_dict(), first.to_module().state_dict())
    with pytest.raises(UserError, match="holds a different run"):
        adapt(None, source, out=tmp_path / "2", model=second, **QUICK)


def test_run_that_was_trained_on_a_source_can_be_the_model(finished_run, target, tmp_path):
    run = adapt(None, target, out=tmp_path, model=finished_run.folder, **{**QUICK, "update_lr_scale": 0})
    expected = finished_run.predict_proba(target)
    np.testing.assert_allclose(run.predict_proba(target, baseline=True), expected, atol=1e-4)
    class_probabilities = expected[run.classes].to_numpy()
    np.testing.assert_allclose(
        run.predict_proba(target), class_probabilities / class_probabilities.sum(1)[:, None], atol=1e-3
    )
    with pytest.raises(UserError, match="Export it as ONNX"):
        run.to_module()


@pytest.mark.parametrize("method", ["distill", "source-only"])
def test_source_labels_follow_the_order_of_the_model(method, source, target, tmp_path):
    settings = {"teacher": "none"} if method == "distill" else {"lr": 0.05}
    description = {"model": make_network(), "classes": MODEL_CLASSES, "size": 16}
    run = adapt(source, target, out=tmp_path, method=method, steps=40, **description, **settings)
    assert run.classes == MODEL_CLASSES
    assert run.predict(source).label.tolist() == sorted(CLASSES * 6)


def test_one_image_gives_a_report(target, tmp_path, report_figures):
    run = adapt_network(make_network(), [next(target.glob("*/*.png"))], tmp_path)
    assert "your model" in (run.folder / "report.html").read_text(encoding="utf-8")


def test_onnx_export_describes_the_preprocessing_of_the_model(target, tmp_path):
    run = adapt_network(make_network(), target, tmp_path / "run", preprocessing={"resize": 20})
    run.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    description = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (description["keep_aspect_ratio"], description["interpolation"]) == (True, "bilinear")
    resize = transforms.Compose([transforms.Resize(20), transforms.CenterCrop(20)])
    images = np.stack([resize(Image.open(path)) for path in run.predict(target).path])
    np.testing.assert_allclose(session.run(None, {"images": images})[0], run.predict_proba(target), atol=1e-4)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])

    def forward(self, images):
        return sum(head(images.mean((2, 3))) for head in self.heads)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": ["a", "b"]}, "3 outputs, but classes has 2 names"),
        ({"classes": ["a", "b", "A"]}, "must be distinct"),
        ({"classes": {"b": 1, "a": 0, "c": 2}}, "order of the outputs; got a dict"),
        ({"classes": None}, "has no class names"),
        ({"classes": "classes.txt"}, "neither a file"),
        ({"model": TwoHeads()}, "must end in one nn.Linear"),
        ({"model": "missing.pt"}, "not a weights file"),
        ({"model": None}, "describes a trained classifier"),
        ({"model": None, "classes": None}, "source=None needs"),
        ({"preprocessing": {"meen": 0}}, "nearest is 'mean'"),
        ({"preprocessing": {"resize": 8}}, "size <= resize"),
        ({"backbone": "siglip"}, "has its own backbone"),
        ({"method": "dann"}, "needs source images of every class"),
        ({"closed_set": False}, "needs source images of every class"),
        ({"embedding": 8}, "keeps its linear last layer"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, message, target, tmp_path):
    with pytest.raises(UserError, match=message):
        adapt(None, target, out=tmp_path, size=16, **{"model": make_network(), "classes": CLASSES, **arguments})
    assert not list(tmp_path.iterdir())


def test_weights_file_must_be_a_matching_state_dict(tmp_path):
    path = tmp_path / "weights.pt"
    torch.save({"state_dict": timm.create_model("test_resnet", num_classes=3).state_dict(), "epoch": 1}, path)
    with pytest.raises(UserError, match="3 outputs, but classes has 2 names"):
        load_classifier(path, "a,b", "test_resnet", size=32)
    with pytest.raises(UserError, match=r"do not match architecture='test_vit': \d+ missing .* unexpected"):
        load_classifier(path, "a,b,c", "test_vit", size=32)
    torch.save(make_network(), path)
    with pytest.raises(UserError, match="pickled objects, which are never loaded"):
        load_classifier(path, "a,b,c", "test_resnet")


@pytest.mark.parametrize(("key", "prefix"), [("model_state_dict", ""), ("state_dict", "model."), ("model", "module.")])
def test_half_precision_checkpoint_with_a_prefix_loads(key, prefix, tmp_path):
    network = timm.create_model("test_resnet", num_classes=3).half()
    torch.save({key: network.state_dict(prefix=prefix), "epoch": 1}, tmp_path / "checkpoint.pt")
    model = load_classifier(tmp_path / "checkpoint.pt", "a,b,c", "test_resnet", size=32)
    assert torch.equal(model.head.classifier.weight, network.fc.weight.float())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_classes_file_may_have_a_bom_crlf_and_a_blank_last_line(encoding, tmp_path):
    (tmp_path / "classes.txt").write_bytes("zèbre\r\nant, red \r\n\r\n".encode(encoding))
    assert read_classes(tmp_path / "classes.txt") == ["zèbre", "ant, red"]


def test_exported_file_keeps_its_preprocessing_and_class_order(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3)
    model = load_classifier(network, "c,a,b", preprocessing={"size": 32, "resize": 49, "mean": [0.1, 0.2, 0.3]})
    path = tmp_path / "new.safetensors"
    export_state_dict(model, network, path)
    assert load_classifier(path, "c,a,b", "test_resnet").backbone.preprocessing == model.backbone.preprocessing
    with pytest.raises(UserError, match="not in the order of the model's outputs"):
        load_classifier(path, "a,b,c", "test_resnet")


def test_initial_head_of_a_wide_calibrated_model_gives_its_logits():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 224 * 224, 3))  # a square matrix of this width needs 181 GB
    model = replace(load_classifier(network, "a,b,c"), calibration=SimpleNamespace(temperature=2))
    features = torch.randn(2, model.backbone.width)
    torch.testing.assert_close(create_initial_head(model)(features), model.head(features) / 2)


def save_hugging_face_model(directory, processor, dtype=torch.float32):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    network = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes))
    deepcopy(network).to(dtype).save_pretrained(directory)
    processor.save_pretrained(directory)
    return network


def test_normalization_is_that_of_the_image_processor(tmp_path):
    size = {"height": 32, "width": 32}
    processor = transformers.EfficientNetImageProcessor(size=size, include_top=True)  # it divides by std twice
    save_hugging_face_model(tmp_path, processor)
    backbone = load_classifier(f"local-dir:{tmp_path}").backbone
    color = (10, 100, 200)
    expected = processor(Image.new("RGB", (32, 32), color), return_tensors="pt").pixel_values[0, :, :1, :1]
    torch.testing.assert_close((torch.tensor(color).view(3, 1, 1) - backbone.mean) / backbone.std, expected)

    transformers.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=size).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="BGR"):
        load_classifier(f"local-dir:{tmp_path}")


def test_weights_are_not_rounded_to_the_dtype_of_the_repository(tmp_path):
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    network = save_hugging_face_model(tmp_path, processor, torch.bfloat16)
    torch.save(network.state_dict(), tmp_path / "float32.pt")
    model = load_classifier(tmp_path / "float32.pt", "a,b", f"local-dir:{tmp_path}")
    assert torch.equal(model.head.classifier.weight, network.classifier.weight)


def test_feature_columns_follow_the_order_of_the_model(tmp_path):
    labels = ["a", "b"] * 10
    frame = pd.DataFrame(np.eye(2)[[0, 1] * 10] + np.random.default_rng(0).normal(0, 0.1, (20, 2)), columns=["x", "y"])
    first = adapt((frame, labels), frame, out=tmp_path / "1", method="source-only", steps=50, lr=0.05)
    swapped = frame[["y", "x"]]
    second = adapt((swapped, labels), swapped, (swapped[:2], labels[:2]), tmp_path / "2", model=first, steps=1)
    assert second.predict(frame, baseline=True).label.tolist() == labels


def test_command_line_keeps_a_model_class_that_is_named_like_a_placeholder(source, target, tmp_path, run_cli):
    paths = sorted(source.glob("*/*.png"))
    labels = ["good", "bad", "no_label"] * (len(paths) // 3)
    pd.DataFrame({"path": paths, "label": labels}).to_csv(tmp_path / "source.csv", index=False)
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "old.pt")
    flags = ["--model", tmp_path / "old.pt", "--architecture", "test_resnet", "--classes", "good,bad,no_label"]
    flags += ["--size", 32, "--out", tmp_path / "run", *QUICK_FLAGS]
    assert run_cli("adapt", tmp_path / "source.csv", target, *flags)[0] == 0
    assert load(tmp_path / "run").summary["read"]["source"] == len(paths)


def test_grayscale_hugging_face_model_keeps_its_preprocessing(tmp_path):
    config = transformers.ResNetConfig(num_channels=1, embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    normalization = {"image_mean": [0.45], "image_std": [0.22]}
    transformers.ConvNextImageProcessor(size={"shortest_edge": 28}, **normalization).save_pretrained(tmp_path)
    preprocessing = load_classifier(f"local-dir:{tmp_path}").backbone.preprocessing
    assert (preprocessing.resize, preprocessing.mean, preprocessing.std) == (32, (0.45,), (0.22,))
