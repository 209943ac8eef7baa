"""Options resolve to a configuration in the same way for built-in methods and plug-ins."""

from collections import OrderedDict
from dataclasses import dataclass, replace

import pytest
from test_updates import make_paper_trainer
from torch import nn

from uda_nb import UserError
from uda_nb.app.grids import grid
from uda_nb.core.validation import UnitInterval
from uda_nb.methods.recipes import Options, resolve_config
from uda_nb.methods.registry import METHODS, register
from uda_nb.models.loading import make_backbone
from uda_nb.training.method import Method
from uda_nb.training.trainer import make_optimizer


@pytest.fixture(autouse=True)
def restore_registry():
    yield
    METHODS.pop("plugin", None)


def test_from_keywords_separates_options_from_settings():
    options = Options.from_keywords(method="cdac", seed=3, steps=10, cls=1)
    assert options == Options(method="cdac", seed=3, settings={"steps": 10, "cls": 1})


def test_default_backbone_is_siglip_for_photos_only():
    assert resolve_config(Options()).backbone == "siglip"
    assert resolve_config(Options(), dataset="office31").backbone == "siglip"
    assert resolve_config(Options(), dataset="digits").backbone == "digit-cnn"


def test_backbone_alias_gives_the_config_and_key_of_its_timm_name():
    names = ["dinov2-small", "vit_small_patch14_dinov2.lvd142m"]
    alias_trial, timm_trial = grid("office31", [("amazon", "webcam")], ["anchor"], 1, backbone=names)
    assert alias_trial.get_config() == timm_trial.get_config()
    assert alias_trial.key == timm_trial.key


@pytest.mark.parametrize("keywords", [{}, {"tune": "all"}, {"recipe": "paper"}, {"backbone": "digit-cnn"}])
@pytest.mark.parametrize("base", [Method, METHODS["sda-tcl"]])
def test_declared_value_is_kept_under_every_recipe(base, keywords):
    @dataclass(eq=False)
    class Plugin(base):
        start_step: int = 7
        discriminator_width: int = 9

    register("plugin", Plugin)
    method = resolve_config(Options.from_keywords(method="plugin", steps=10, **keywords)).build_method()
    assert method.start_step == 7
    assert method.discriminator_width == 9


@pytest.mark.parametrize("name", list(METHODS))
def test_empty_subclass_resolves_like_its_base(name):
    register("plugin", type("Plugin", (METHODS[name],), {}))
    for dataset, task in (("domainnet", ("real", "sketch")), ("digits", ("usps", "mnist"))):
        trials = grid(dataset, [task], [name, "plugin"], 1, shots=[0, 3], recipe=["paper", "tuned", "cdac-paper"])
        for base_trial, plugin_trial in zip(trials[::2], trials[1::2], strict=True):
            assert plugin_trial.get_config() == replace(base_trial.get_config(), method="plugin")


def test_all_methods_on_a_task_share_one_recipe():
    names = [name for name, method in METHODS.items() if not method.is_source_free]
    configs = [
        resolve_config(Options(method=name, recipe="paper"), has_shots=True, dataset="domainnet") for name in names
    ]
    assert {config.backbone for config in configs} == {"resnet34.tv_in1k"}
    (training,) = {config.training for config in configs}
    assert training.optimiser == "sgd"
    assert training.steps == 50_000


def test_field_has_only_its_declared_bounds():
    @dataclass(eq=False)
    class Plugin(Method):
        margin: float = 0.5
        threshold: float = 0.5
        mix: UnitInterval = 0.5

    register("plugin", Plugin)
    method = resolve_config(Options.from_keywords(method="plugin", margin="-0.5", threshold=3)).build_method()
    assert method.margin == -0.5
    assert method.threshold == 3
    with pytest.raises(UserError, match="mix=3"):
        resolve_config(Options.from_keywords(method="plugin", mix=3))


@pytest.mark.parametrize("name", ["hedge", "rectified", "from_means"])
def test_obsolete_setting_is_an_unknown_setting(name):
    with pytest.raises(UserError, match=f"Unknown anchor setting '{name}'"):
        resolve_config(Options(settings={name: 1}))


@pytest.mark.parametrize(
    ("base", "name", "value", "replacement"),
    [
        (Method, "rectified", True, "embedding_relu"),
        (Method, "classifier", "centres", "centers"),
        (METHODS["anchor"], "hedge", 0.1, "source_prediction_weight"),
        (METHODS["sda-tcl"], "centre_lr", 0.1, "center_lr"),
    ],
)
def test_register_rejects_obsolete_declaration(base, name, value, replacement):
    namespace = {"__annotations__": {name: type(value)}, name: value}
    plugin = dataclass(eq=False)(type("Plugin", (base,), namespace))
    with pytest.raises(UserError, match=f"Plugin declares.*{name}.*'{replacement}'"):
        register("plugin", plugin)
    assert "plugin" not in METHODS


def test_obsolete_value_from_defaults_is_rejected():
    class Plugin(Method):
        @staticmethod
        def defaults(recipe, steps):
            return {"classifier": "centres"}

    register("plugin", Plugin)
    with pytest.raises(UserError, match="classifier='centers'"):
        resolve_config(Options(method="plugin"))


def test_plugin_may_define_a_field_with_another_methods_obsolete_name():
    @dataclass(eq=False)
    class Plugin(Method):
        trust: float = 0.5

    register("plugin", Plugin)
    assert resolve_config(Options.from_keywords(method="plugin", trust=0.7)).build_method().trust == 0.7


@pytest.mark.parametrize(
    ("backbone", "expected_lr"),
    [("alexnet", 0.01), (nn.Sequential(OrderedDict(classifier=nn.Conv2d(3, 2, 8))), 0.001)],
)
def test_only_alexnet_classifier_layers_get_the_full_learning_rate(backbone, expected_lr):
    method = make_paper_trainer("cdac", shots=3).method
    method.backbone = make_backbone(backbone, 64, pretrained=False)
    config = resolve_config(Options(backbone=backbone, recipe="paper"), has_shots=True)
    groups = make_optimizer(method, config.training).param_groups
    lr_by_parameter = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert {lr_by_parameter[parameter] for parameter in method.backbone.body.classifier.parameters()} == {expected_lr}
    assert lr_by_parameter[next(method.backbone.parameters())] == 0.001


@pytest.mark.parametrize(("backbone", "expected_limit"), [("alexnet", 0.3), ("resnet34.tv_in1k", 0.5)])
def test_ape_has_the_entropy_limit_of_its_authors_for_each_backbone(backbone, expected_limit):
    config = resolve_config(Options("ape", backbone, recipe="cdac-paper"))
    assert config.hyperparameters["entropy_limit"] == expected_limit
