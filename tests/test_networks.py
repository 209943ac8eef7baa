"""The user's own networks: their classifiers, frozen parameters, inputs and outputs, and the user's `Accelerator`."""

import json
import warnings
from contextlib import suppress
from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from conftest import CLASSES, FAST_OPTIONS, make_image
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune

from uda_nb import UserError, adapt, load
from uda_nb.data.decoding import compute_content_hash
from uda_nb.data.images import Preprocessing
from uda_nb.models.backbones import CUSTOM_BACKBONE, Backbone
from uda_nb.models.loading import compute_backbone_identity, make_backbone, remove_classifier
from uda_nb.models.model import Head, HeadConfig, Model
from uda_nb.storage import weights
from uda_nb.storage.run_directory import RunDirectory
from uda_nb.training.trainer import Callback

SIZE = 16
FEATURE_DIM = 6
CLASS_COUNT = len(CLASSES)
OPTIONS = {"size": SIZE, "steps": 4, "device": "cpu", "precision": "float32", "closed_set": True}
OPTIONS.update(source_batch=4, target_batch=4)
PIXELS = 255 * torch.rand(3, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))


def build_network(*last_layers, channels=3):
    torch.manual_seed(0)
    first_block = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    return nn.Sequential(first_block, nn.Conv2d(4, FEATURE_DIM, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *last_layers)


def apply_weight_norm_hook(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(layer)


def build_untrained_model(backbone):
    return Model(CLASSES, backbone, Head(HeadConfig(backbone.width, CLASS_COUNT)).eval())


class SavedModuleWrapper(nn.Module):
    """The structure of PEFT's `modules_to_save`, with an inactive adapter after the active one."""

    def __init__(self, module):
        super().__init__()
        self.original_module = module
        self.modules_to_save = nn.ModuleDict({name: deepcopy(module) for name in ("default", "other")})
        self.active_adapters = ["default"]
        self.disable_adapters = False

    def forward(self, inputs):
        return self.modules_to_save["default"](inputs)


class LoraLinear(nn.Module):
    """The structure of a linear layer with PEFT's LoRA."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer
        self.out_features = layer.out_features
        self.lora_A = nn.Linear(layer.in_features, 2)
        self.lora_B = nn.Linear(2, layer.out_features)
        self.lora_embedding_A = nn.ParameterDict()

    def forward(self, inputs):
        return self.base_layer(inputs) + self.lora_B(self.lora_A(inputs))


class CosineLinear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.weight = layer.weight

    def forward(self, inputs):
        return F.normalize(inputs) @ F.normalize(self.weight).T


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


CLASSIFIER_WRAPPERS = {
    "weight norm hook": apply_weight_norm_hook,
    "spectral norm hook": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "custom parametrization": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "modules_to_save": SavedModuleWrapper,
    "LoRA": LoraLinear,
    "cosine": CosineLinear,
}


@pytest.mark.parametrize("name", CLASSIFIER_WRAPPERS)
def test_wrapped_classifier_is_removed(name):
    network = build_network(CLASSIFIER_WRAPPERS[name](nn.Linear(FEATURE_DIM, CLASS_COUNT)), nn.Softmax(1))
    backbone = make_backbone(remove_classifier(network, CLASS_COUNT), SIZE)
    assert torch.equal(backbone(PIXELS), make_backbone(build_network(), SIZE)(PIXELS))
    assert network(PIXELS).shape[1] == CLASS_COUNT


@pytest.mark.parametrize("name", CLASSIFIER_WRAPPERS)
def test_wrapped_projection_is_kept(name):
    network = build_network(CLASSIFIER_WRAPPERS[name](nn.Linear(FEATURE_DIM, 5)))
    assert make_backbone(remove_classifier(network, CLASS_COUNT), SIZE).width == 5


def test_parametrized_classifier_of_a_library_model_is_removed_for_any_class_count():
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=7)
    parametrizations.weight_norm(network.fc)
    assert isinstance(remove_classifier(network, CLASS_COUNT).fc, nn.Identity)


@pytest.mark.parametrize("wrap", [apply_weight_norm_hook, nn.utils.spectral_norm, parametrizations.weight_norm])
def test_normalized_convolution_is_fine_tuned_and_reloads(wrap, source, target, tmp_path):
    network = build_network()
    wrap(network[1])
    initial_weights = deepcopy(network.state_dict())
    run = adapt(source, target, out=tmp_path, backbone=network, tune="all", **OPTIONS)
    backbone = load(tmp_path, network).model().backbone
    for name, parameter in backbone.body[1].named_parameters(prefix="1"):
        assert not torch.equal(parameter, initial_weights[name])
    features = backbone(PIXELS)  # leaves a weight with a gradient history on the layer
    assert torch.equal(deepcopy(backbone)(PIXELS), features)
    assert torch.equal(run.model().backbone(PIXELS), features)


def test_frozen_parameters_and_batch_norm_statistics_are_not_trained(source, target, tmp_path):
    network = build_network()
    network[0].requires_grad_(False)
    run = adapt(source, target, out=tmp_path, backbone=network, tune="all", **OPTIONS)
    for model in (run.model(), run.model(baseline=True)):
        torch.testing.assert_close(model.backbone.body[0].state_dict(), network[0].state_dict(), rtol=0, atol=0)
        assert not torch.equal(model.backbone.body[1].weight, network[1].weight)


def test_fully_frozen_network_is_fine_tuned_with_a_warning(source, target, tmp_path, recwarn):
    network = build_network().requires_grad_(False).append(nn.Linear(FEATURE_DIM, CLASS_COUNT))
    adapt(source, target, out=tmp_path / "head", backbone=network, **OPTIONS)
    assert not [warning for warning in recwarn if "requires_grad" in str(warning.message)]
    with pytest.warns(UserWarning, match="requires_grad=False"):
        run = adapt(source, target, out=tmp_path / "all", backbone=network, tune="all", **OPTIONS)
    assert not torch.equal(run.model().backbone.body[1].weight, network[1].weight)
    assert not network[1].weight.requires_grad


def test_freezing_changes_the_identity_but_not_the_fingerprint():
    network = build_network()
    network[0].requires_grad_(False)
    assert compute_backbone_identity(network) != compute_backbone_identity(build_network())
    assert len({make_backbone(module, SIZE).compute_fingerprint() for module in (network, build_network())}) == 1


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", ["digit-cnn", FAST_OPTIONS["backbone"]])
def test_backbone_of_a_run_keeps_its_preprocessing_and_features(name, is_nested, source, target, tmp_path):
    original = make_backbone(name, 28)
    module = nn.Sequential(original, nn.Linear(original.width, CLASS_COUNT)) if is_nested else original
    pixels = 255 * torch.rand(2, original.preprocessing.channels, 28, 28)
    expected = original(pixels)
    run = adapt(source, target, out=tmp_path, backbone=module, **OPTIONS | {"size": None})
    for backbone in (run.model().backbone, load(tmp_path, module).model().backbone, original):
        assert backbone.preprocessing == original.preprocessing
        torch.testing.assert_close(backbone(pixels), expected)


def test_backbone_of_a_run_keeps_its_last_layer_and_normalization_at_another_size():
    preprocessing = Preprocessing(SIZE, SIZE, (0.1,) * 3, (0.7,) * 3)
    original = Backbone(CUSTOM_BACKBONE, build_network(nn.Linear(FEATURE_DIM, CLASS_COUNT)), preprocessing)
    backbone = make_backbone(remove_classifier(original, CLASS_COUNT), 2 * SIZE)
    assert backbone.preprocessing.size == 2 * SIZE
    assert torch.equal(backbone(PIXELS), original(PIXELS))


def rewrite_model_metadata(directory, version):
    """Convert the `model.json` of a closed-set run to the format `version`, 1 or 2."""
    path = directory / "model.json"
    stored = json.loads(path.read_text())
    for key in ("module_rules", "ood_detector", "baseline_ood_detector", "calibration", "baseline_calibration"):
        del stored[key]
    path.write_text(json.dumps({**stored, "format_version": version, "familiarity": {}}))


def rewrite_command_in_format_2(directory):
    path = directory / "command.json"
    stored = json.loads(path.read_text())
    del stored["format_version"], stored["refine"]
    hashes = stored.pop("hashes")
    stored.update(stored.pop("settings"), images=hashes["data"], weights=hashes["weights"], baseline="source-only")
    path.write_text(json.dumps(stored))


class Interrupt(Callback):
    def after_step(self, trainer, losses):
        raise KeyboardInterrupt


def make_shots():
    return [make_image(label, 100, dim=True) for label in range(CLASS_COUNT)], CLASSES


def build_weight_normalized_classifier():
    return build_network(parametrizations.weight_norm(nn.Linear(FEATURE_DIM, CLASS_COUNT)))


def build_partly_frozen_network():
    network = build_network()
    network[0].requires_grad_(False)
    return network


FORMAT_2_MODULES = {
    "weight-normalized classifier": build_weight_normalized_classifier,
    "backbone of a run": lambda: make_backbone(build_network(), SIZE),
    "partly frozen": build_partly_frozen_network,
}


@pytest.mark.parametrize("tune", ["head", "all"])
@pytest.mark.parametrize("name", FORMAT_2_MODULES)
def test_format_2_run_resumes_exports_and_refines_with_its_rules(name, tune, source, target, tmp_path, monkeypatch):
    module = FORMAT_2_MODULES[name]()
    directory = tmp_path / "run"
    options = OPTIONS | {"backbone": module, "tune": tune, "method": "source-only", "checkpoint_seconds": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "read_command_version", lambda _: 2)
        adapt(source, target, out=directory, callbacks=[Interrupt()], **options)
    rewrite_command_in_format_2(directory)
    expected = adapt(source, target, out=directory, **options).predict_proba(target)

    rewrite_model_metadata(directory, version=2)
    run = adapt(source, target, out=directory, **options)
    run.export(tmp_path / "export")
    assert load(tmp_path / "export", module, precision="float32").predict_proba(target).equals(expected)
    refined_run = run.refine(tmp_path / "refined", make_shots())
    assert refined_run.predict_proba(target, baseline=True).equals(expected)

    format_2_backbone = Backbone(CUSTOM_BACKBONE, deepcopy(module), Preprocessing(SIZE, SIZE))
    for backbone in (run.model().backbone, refined_run.model().backbone):
        assert repr(backbone) == repr(format_2_backbone)
        if tune == "head":
            assert torch.equal(backbone(PIXELS), format_2_backbone(PIXELS))
        else:
            assert not torch.equal(next(backbone.parameters()), next(module.parameters()))


def test_format_1_run_keeps_its_classifier_when_exported(tmp_path):
    module = build_network(nn.Linear(FEATURE_DIM, CLASS_COUNT))
    model = build_untrained_model(Backbone(CUSTOM_BACKBONE, module, Preprocessing(SIZE, SIZE)))
    weights.save_models(tmp_path, model, baseline=model)
    rewrite_model_metadata(tmp_path, version=1)
    weights.save_models(tmp_path / "export", *weights.load_models(tmp_path, module))
    exported, _ = weights.load_models(tmp_path / "export", module)
    assert torch.equal(exported.backbone(PIXELS), model.backbone(PIXELS))


def build_reinitialized_network():
    network = build_network()
    network[1].reset_parameters()
    return network


def test_refine_uses_the_stored_weights_of_a_frozen_network(source, target, tmp_path):
    run = adapt(source, target, out=tmp_path / "run", backbone=build_network(), **OPTIONS)
    loaded_run = load(run.folder, build_reinitialized_network(), precision="float32")
    refined_run = loaded_run.refine(tmp_path / "refined", make_shots())
    assert torch.equal(refined_run.model().backbone(PIXELS), run.model().backbone(PIXELS))
    assert refined_run.predict_proba(target, baseline=True).equals(run.predict_proba(target))


def test_refine_needs_the_initial_weights_of_a_fine_tuned_network(source, target, tmp_path):
    run = adapt(source, target, out=tmp_path / "run", backbone=build_network(), tune="all", **OPTIONS)
    with pytest.raises(UserError, match="differs from the module that .* was fine-tuned from"):
        load(run.folder, build_reinitialized_network()).refine(tmp_path / "refined", make_shots())
    refined_run = load(run.folder, build_network()).refine(tmp_path / "refined", make_shots())
    assert refined_run.predict_proba(target, baseline=True).equals(run.predict_proba(target))


def test_refine_names_the_saved_labels_for_a_download_from_another_run(source, target, tmp_path):
    run = adapt(source, target, out=tmp_path / "run", backbone=build_network(), **OPTIONS)
    other_run = adapt(target, source, out=tmp_path / "other", backbone=build_network(), **OPTIONS)
    image_path = source / CLASSES[0] / "photo 0.png"
    download_path = tmp_path / "labels.csv"
    row = f"1,{image_path.name},{CLASSES[0]},{compute_content_hash(image_path)},other"
    download_path.write_text(f"number,path,label,content_hash,run\n{row}\n")
    with pytest.raises(UserError, match="that run's verdict, and then use that run's your_labels.csv"):
        run.refine(tmp_path / "refined", download_path)
    with suppress(UserError):  # one label may be too few for a verdict
        other_run.verdict(download_path)
    refined_run = run.refine(tmp_path / "refined", other_run.folder / "your_labels.csv")
    assert list(refined_run.model().shots) == [compute_content_hash(image_path)]


@pytest.mark.parametrize("last_layers", [[], [nn.BatchNorm1d(FEATURE_DIM)], [FunctionLayer(F.normalize)]])
def test_squeezing_network_takes_any_batch_size(last_layers):
    backbone = make_backbone(build_network(FunctionLayer(torch.squeeze), *last_layers), SIZE)
    expected = make_backbone(build_network(*last_layers), SIZE)(PIXELS)
    for count in (1, 2, 3):
        torch.testing.assert_close(backbone(PIXELS[:count]), expected[:count])


def test_squeezing_network_with_a_weight_norm_hook_exports_for_any_batch_size(tmp_path):
    network = build_network(FunctionLayer(torch.squeeze))
    apply_weight_norm_hook(network[1])
    model = build_untrained_model(make_backbone(network, SIZE, whole_frame=True))
    images = PIXELS.permute(0, 2, 3, 1).to(torch.uint8)
    expected = model.compute_probabilities(model.backbone(model.backbone.make_view(images))).numpy()
    weights.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count in (1, 2, 3):
        (probabilities,) = session.run(None, {"images": images[:count].numpy()})
        np.testing.assert_allclose(probabilities, expected[:count], atol=1e-5, strict=True)


def test_network_that_pools_the_batch_is_rejected():
    with pytest.raises(UserError, match="one row of features for each image"):
        make_backbone(build_network(FunctionLayer(lambda features: features.mean(0).expand(5, -1))), SIZE)


GRAYSCALE_NETWORKS = {
    "convolution": lambda: build_network(channels=1),
    "perceptron": lambda: nn.Sequential(
        FunctionLayer(lambda images: images.reshape(-1, SIZE**2)), nn.Linear(SIZE**2, 5)
    ),
    "timm": lambda: timm.create_model(FAST_OPTIONS["backbone"], in_chans=1),
}


@pytest.mark.parametrize("name", GRAYSCALE_NETWORKS)
def test_single_channel_network_gets_normalized_grayscale_images(name, source, target, tmp_path):
    network = GRAYSCALE_NETWORKS[name]()
    run = adapt(source, target, out=tmp_path, backbone=network, tune="all", method="cdac", **OPTIONS)
    preprocessing = load(tmp_path, network).model().backbone.preprocessing
    statistics = getattr(network, "pretrained_cfg", vars(Preprocessing()))
    assert preprocessing.mean == pytest.approx([np.mean(statistics["mean"])])
    assert preprocessing.std == pytest.approx([np.mean(statistics["std"])])
    assert run.predict(target).label.isin(CLASSES).all()


def test_single_channel_model_in_a_directory_reloads(source, target, tmp_path):
    network = timm.create_model(FAST_OPTIONS["backbone"], in_chans=1)
    timm.models._hub.save_for_hf(network, tmp_path / "saved", model_args={"in_chans": 1}, safe_serialization=True)
    adapt(source, target, out=tmp_path / "run", backbone=f"local-dir:{tmp_path / 'saved'}", **OPTIONS)
    assert load(tmp_path / "run").model().backbone.preprocessing.channels == 1


def test_network_that_converts_rgb_itself_gets_rgb():
    network = nn.Sequential(FunctionLayer(lambda images: images.mean(1, keepdim=True)), build_network(channels=1))
    assert make_backbone(network, SIZE).preprocessing.channels == 3


@pytest.fixture
def isolated_accelerate_state():
    def reset_state():
        AcceleratorState._reset_state()
        GradientState._reset_state()

    reset_state()
    yield
    reset_state()


def test_accelerator_of_the_user_is_neither_changed_nor_inherited(isolated_accelerate_state, source, target, tmp_path):
    options = OPTIONS | {"tune": "all", "optimiser": "sgd"}  # unlike Adam, SGD shows a scaled loss
    expected = adapt(source, target, out=tmp_path / "expected", backbone=build_network(), **options)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
    state = repr([AcceleratorState(), GradientState()])
    run = adapt(source, target, out=tmp_path / "run", backbone=accelerator.prepare(build_network()), **options)
    assert run.predict_proba(target).equals(expected.predict_proba(target))
    assert repr([AcceleratorState(), GradientState()]) == state
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 4)
