"""`tune="lora"` and `tune="last-N"`, AdamW, and layer-wise learning rate decay."""

import pickle
import sys
from copy import deepcopy

import pytest
import timm
import torch
import torchvision
import transformers
from test_every_method import SMALL_SETTINGS, SOURCE_METHODS, make_color_samples, make_color_task
from torch import nn

from uda_nb import DomainAdapter, UserError, adapt, load
from uda_nb.core.hardware import detect_hardware
from uda_nb.methods.recipes import Options, resolve_config
from uda_nb.models import partial_tuning
from uda_nb.models.backbones import IdentityBackbone
from uda_nb.models.loading import make_backbone, remove_classifier
from uda_nb.models.partial_tuning import find_blocks
from uda_nb.models.tuning import get_tuning_strategy
from uda_nb.pipeline.fit import create_tuning_strategy, fit, resolve_task_config
from uda_nb.storage.checkpoints import CheckpointCallback, read_checkpoint
from uda_nb.training.trainer import Callback, HistoryCallback, make_optimizer

TUNE_MODES = ["lora", "last-1"]


def build_network():
    """Return two blocks, each a convolution with batch normalization, for 8 px images."""
    torch.manual_seed(0)
    first_block = [nn.Conv2d(3, 8, 2, 2), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*first_block, nn.Conv2d(8, 8, 2, 2), nn.BatchNorm2d(8), nn.ReLU())


def create_strategy(tune, network, size=8):
    return get_tuning_strategy(tune)(make_backbone(network, size), detect_hardware("cpu", "float32"), on_disk=False)


def train_model(method, tune, callbacks=(), **settings):
    """Return the trained model and its tuning strategy."""
    settings = SMALL_SETTINGS | {"steps": 4} | settings
    options = Options(method, build_network(), tune, size=8, device="cpu", precision="float32", settings=settings)
    task = make_color_task(shot_count=3)
    config = resolve_task_config(task, options)
    tuning = create_tuning_strategy(config, options, task, on_disk=False)
    return fit(task.read_inputs(tuning.read).build_training_data(), tuning, config, callbacks), tuning


@pytest.mark.parametrize(
    ("tune", "expected_names"),
    [
        ("lora", {"0.weight", "3.weight"}),
        ("last-1", {"3.weight", "4.weight", "4.bias", "4.running_mean", "4.running_var", "4.num_batches_tracked"}),
    ],
)
@pytest.mark.parametrize("method", SOURCE_METHODS)
def test_method_changes_only_the_trained_tensors(method, tune, expected_names):
    model, tuning = train_model(method, tune)
    before = tuning.backbone.body.state_dict()
    after = model.backbone.body.state_dict()
    assert list(after) == list(before)
    changed_names = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed_names - {"3.bias"} == expected_names  # batch normalization cancels that bias's gradient
    assert all(parameter.requires_grad for parameter in model.backbone.parameters())

    rebuilt = deepcopy(tuning.backbone)
    assert model.backbone.weight_update.base_fingerprint == rebuilt.compute_fingerprint()
    rebuilt.apply_weight_update(model.backbone.weight_update)
    torch.testing.assert_close(rebuilt.body.state_dict(), after, rtol=0, atol=0)


TRANSFORMER_SIZES = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
LIBRARY_NETWORKS = {
    "timm ViT": lambda: timm.create_model("test_vit", img_size=32),
    "timm ResNet": lambda: timm.create_model("test_resnet"),
    "torchvision ViT": lambda: torchvision.models.VisionTransformer(32, 16, 3, 2, 8, 8),
    "torchvision ShuffleNet": lambda: torchvision.models.ShuffleNetV2([1, 1, 2], [8] * 5),
    "Hugging Face ViT": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, **TRANSFORMER_SIZES)
    ),
}


@pytest.mark.parametrize("tune", ["lora", "last-2"])
@pytest.mark.parametrize("name", LIBRARY_NETWORKS)
def test_library_network_keeps_its_architecture_and_trained_features(name, tune):
    torch.manual_seed(0)
    strategy = create_strategy(tune, remove_classifier(LIBRARY_NETWORKS[name]()), size=32)
    backbone, trainable = strategy.create_backbones()
    assert tune == "lora" or trainable.cache is not None
    pixels = 255 * torch.rand(3, 3, 32, 32)
    with torch.no_grad():
        for parameter in trainable.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        expected = trainable.eval()(pixels)
        trainable.finish_training()
        assert torch.dist(backbone(pixels), expected) < 1e-4 * expected.norm()
        assert torch.dist(strategy.backbone(pixels), expected) > 1e-2 * expected.norm()
    assert repr(backbone) == repr(strategy.backbone)


@pytest.mark.parametrize(
    ("name", "block_count", "last_block"),
    [("resnet50", 16, "layer4.2"), ("vit_base_patch16_siglip_224", 12, "blocks.11"), ("regnetx_002", 13, "s4.b7")],
)
def test_blocks_are_found_in_a_network_and_through_a_wrapper(name, block_count, last_block):
    with torch.device("meta"):
        network = timm.create_model(name, num_classes=0)
    blocks = find_blocks(network)
    assert len(blocks) == block_count
    assert blocks[-1] is network.get_submodule(last_block)
    assert find_blocks(nn.Sequential(network, nn.Flatten())) == blocks


@pytest.mark.parametrize("method", ["source-only", "cdac", "ape"])
def test_activation_cache_does_not_change_the_losses(method, monkeypatch):
    cached = HistoryCallback()
    _, tuning = train_model(method, "last-1", [cached], steps=8, optimiser="sgd")
    assert 0 < len(tuning._cache.activations) <= 2 * (18 + 30)  # each image and its mirror image, and no strong view
    monkeypatch.setattr(partial_tuning.LastBlocksBackbone, "_can_split", lambda backbone: False)
    uncached = HistoryCallback()
    train_model(method, "last-1", [uncached], steps=8, optimiser="sgd")
    torch.testing.assert_close(cached.rows, uncached.rows, rtol=1e-3, atol=1e-4)


def test_activation_cache_is_bounded(monkeypatch):
    activation_bytes = 8 * 4 * 4 * 4
    monkeypatch.setattr(partial_tuning, "MAX_ACTIVATION_CACHE_BYTES", 5 * activation_bytes)
    _, tuning = train_model("source-only", "last-1")
    assert len(tuning._cache.activations) == 5


class TwoBlocks(nn.Module):
    def __init__(self, compute_output):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)])
        self.compute_output = compute_output

    def forward(self, images):
        return self.compute_output(*self.blocks, images)


@pytest.mark.parametrize(
    ("compute_output", "is_cached"),
    [
        (lambda first, last, images: last(first(images)), True),
        (lambda first, last, images: last(first(images)) + images, False),
        (lambda first, last, images: last(first(images) * last.bias.sum()), False),
        (lambda first, last, images: last(input=first(images)), False),
    ],
    ids=["chain", "skip connection", "trained parameter used early", "keyword argument"],
)
def test_cache_is_used_only_if_the_network_splits(compute_output, is_cached):
    _, trainable = create_strategy("last-1", TwoBlocks(compute_output)).create_backbones()
    assert (trainable.cache is not None) == is_cached


class Interrupt(Callback):
    def after_step(self, trainer, losses):
        if trainer.feed.step == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize("tune", TUNE_MODES)
def test_checkpoint_has_no_frozen_tensor_and_resumes(tune, tmp_path):
    def train_with_checkpoints(*callbacks):
        history = HistoryCallback()
        callbacks = [history, CheckpointCallback(tmp_path / "checkpoint.pt", history), *callbacks]
        return train_model("self-ensembling", tune, callbacks, checkpoint_seconds=0, optimiser="sgd")[0]

    expected, _ = train_model("self-ensembling", tune, optimiser="sgd")
    with pytest.raises(KeyboardInterrupt):
        train_with_checkpoints(Interrupt())
    stored_names = list(read_checkpoint(tmp_path / "checkpoint.pt", []).method_state)
    assert any("body.3" in name for name in stored_names)
    assert [name for name in stored_names if "body.1" in name or "base_layer" in name] == []
    for _ in range(2):  # from step 2, and from the last step
        torch.testing.assert_close(train_with_checkpoints().backbone.state_dict(), expected.backbone.state_dict())


@pytest.mark.parametrize("tune", TUNE_MODES)
def test_adapt_and_estimator_learn_and_reload(tune, tmp_path):
    source = make_color_samples(18)
    target = make_color_samples(30, dim=True)
    options = {"method": "dann", "backbone": build_network(), "tune": tune, "size": 8, **SMALL_SETTINGS}
    adapter = pickle.loads(pickle.dumps(DomainAdapter(**options).fit(source, target=target)))
    assert adapter.score(target, target.labels) >= 0.9
    adapt(source, target, out=tmp_path, **options)
    stored_backbone = load(tmp_path, build_network()).model().backbone
    torch.testing.assert_close(stored_backbone.state_dict(), adapter.model_.backbone.state_dict())


def test_adamw_and_layer_decay_set_each_parameter_group():
    settings = {"optimiser": "adamw", "lr": 1, "backbone_lr_scale": 0.5, "layer_decay": 0.5, "weight_decay": 0.1}
    config = resolve_config(Options("source-only", tune="all", settings=settings))
    method = config.build_method()
    method.backbone = make_backbone(build_network(), 8)
    method.head = nn.Linear(2, 2)
    optimizer = make_optimizer(method, config.training)
    for parameter in method.parameters():
        nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()  # with no gradient, AdamW multiplies a weight by 1 - lr * weight_decay
    layers = [method.backbone.body[0], method.backbone.body[3], method.backbone.body[4], method.head]
    assert [layer.weight.mean().item() for layer in layers] == pytest.approx([0.975, 0.95, 1, 0.9])
    assert all(layer.bias.eq(1).all() for layer in layers)


@pytest.mark.parametrize(
    ("tune", "network", "message"),
    [
        ("last-0", build_network(), "positive number of blocks"),
        ("last-N", build_network(), "positive number of blocks"),
        ("last-3", build_network(), "has 2 blocks"),
        ("last-1", nn.Conv2d(3, 2, 8), "has none"),
        ("last-1", nn.Sequential(nn.Conv2d(3, 2, 8), nn.Conv2d(2, 2, 1).requires_grad_(False)), "trains nothing"),
        ("lora", nn.Sequential(nn.Conv2d(3, 3, 8, groups=3)), "no trainable nn.Linear"),
        ("lora", "small-cnn", "no pretrained weights"),
    ],
)
def test_unsupported_backbone_is_a_user_error(tune, network, message):
    with pytest.raises(UserError, match=message):
        create_strategy(tune, network, size=28).create_backbones()


def test_lora_needs_images_and_peft(monkeypatch):
    with pytest.raises(UserError, match="tune='lora' needs images"):
        get_tuning_strategy("lora")(IdentityBackbone(2), detect_hardware("cpu"))
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UserError, match=r"\[lora\]"):
        create_strategy("lora", build_network())
