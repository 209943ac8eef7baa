"""Images, labels, features and networks that come from Python."""

import shutil
from copy import deepcopy

import datasets
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import timm
import torch
import torchvision
import transformers
from conftest import CLASSES, FAST_OPTIONS, make_image, write_class_directories
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from uda_nb import DomainAdapter, UserError, adapt, load
from uda_nb.data.decoding import compute_content_hash
from uda_nb.data.inputs import load_samples
from uda_nb.data.samples import list_classes
from uda_nb.data.tasks import build_task
from uda_nb.models.loading import compute_backbone_identity, make_backbone

IMAGES = [make_image(index % 3, index) for index in range(6)]
LABELS = np.arange(6) % 3


def test_concatenated_datasets_and_subsets_keep_their_class_names(tmp_path):
    first = ImageFolder(write_class_directories(tmp_path / "a", 1, classes=["bike", "mug"]))
    second = ImageFolder(write_class_directories(tmp_path / "b", 1, classes=["mug", "pen"]))
    expected = ["bike", "mug", "mug", "pen"]
    assert load_samples(first + second, labelled=True).labels == expected
    assert load_samples([first, second], labelled=True).labels == expected
    subset = load_samples(Subset(first + second, torch.tensor([3, 0])), labelled=True)
    assert subset.labels == [path.parent.name for path in subset.items] == ["pen", "bike"]


def test_target_transform_determines_the_labels(source):
    reversed_dataset = ImageFolder(source, target_transform=lambda label: 2 - label)
    assert load_samples(reversed_dataset, labelled=True).labels[::6] == [2, 1, 0]
    with pytest.raises(UserError, match="Some labels are names"):
        load_samples(reversed_dataset + ImageFolder(source), labelled=True)


@pytest.mark.parametrize("missing", [np.nan, None, "", " ", pd.NA, np.float32("nan")])
def test_missing_label_is_rejected(missing):
    labels = ["a", "b", missing, "a", "b", "a"]
    for inputs in [
        (IMAGES, labels),
        (IMAGES, np.array(labels)),
        (IMAGES, pd.Series(labels)),
        list(zip(IMAGES, labels, strict=True)),
        pd.DataFrame({"image": IMAGES, "label": labels}),
    ]:
        with pytest.raises(UserError, match="Label 2 is missing"):
            load_samples(inputs, labelled=True)


@pytest.mark.parametrize(
    "labels",
    [
        LABELS[:, None],
        np.eye(3)[LABELS],
        torch.eye(3)[LABELS],
        pd.get_dummies(LABELS),
        pd.DataFrame(LABELS),
        LABELS.tolist(),
        [[label] for label in LABELS.tolist()],
    ],
)
@pytest.mark.parametrize(
    "inputs",
    [IMAGES, np.eye(6), np.zeros((6, 8, 8), np.uint8), pd.DataFrame(np.eye(6))],
    ids=["images", "features", "gray", "frame"],
)
def test_labels_may_be_a_column_or_one_hot(inputs, labels):
    assert load_samples((inputs, labels), labelled=True).labels == LABELS.tolist()


def test_single_image_loads_with_channels_first_or_last():
    pixels = np.array(IMAGES[0])
    channels_first = np.moveaxis(pixels, 2, 0)
    for inputs in (
        pixels,
        torch.tensor(pixels),
        torch.tensor(channels_first) / 255,
        [channels_first],
        channels_first[None],
        [pixels.astype(int)],
    ):
        assert [compute_content_hash(item) for item in load_samples(inputs).items] == [compute_content_hash(IMAGES[0])]
    with pytest.raises(UserError, match="one color image or 3 gray ones"):
        load_samples(channels_first)
    assert len(load_samples((channels_first, list("abc")), labelled=True)) == 3


def test_dataframe_of_paths_and_labels_keeps_its_index(finished_run, target):
    paths = sorted(target.rglob("*.png"))
    table = pd.DataFrame(
        {"id": range(18), "Label": [path.parent.name for path in paths], "path": map(str, paths)}, index=range(5, 23)
    )
    assert finished_run.evaluate(table)["accuracy"] == 100
    assert finished_run.predict(table).label.equals(table.Label)


@pytest.mark.parametrize("data_format", ["plain", "torch", "undecoded"])
def test_hugging_face_dataset_is_loaded(data_format):
    schema = datasets.Features(
        {"image": datasets.Image(decode=data_format != "undecoded"), "label": datasets.ClassLabel(names=CLASSES)}
    )
    order = [2, 0, 1]
    dataset = datasets.Dataset.from_dict({"image": IMAGES, "label": LABELS}, schema).select(order)
    samples = load_samples(dataset.with_format("torch") if data_format == "torch" else dataset, labelled=True)
    assert samples.labels == [CLASSES[index] for index in order]
    assert compute_content_hash(samples.items[0]) == compute_content_hash(IMAGES[2])
    with pytest.raises(UserError, match="Pass one split"):
        load_samples(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize(
    "inputs",
    [
        None,
        3,
        b"bytes",
        {"a": 1},
        {1, 2},
        object(),
        [None],
        [1, 2, 3],
        [{"a": 1}],
        np.ones(5),
        np.float32(1),
        np.ones((2,) * 5),
        DataLoader(TensorDataset(torch.ones(2))),
        scipy.sparse.eye(3).tocsr(),
        [[1, 2], [3]],
        pd.DataFrame({"a": ["x"]}),
        (IMAGES, None),
        (IMAGES, np.ones((6, 3))),
        (IMAGES, {"a": 1}),
        (np.eye(6), 3),
        (None, [1]),
        [(IMAGES[0], {"a": 1})],
    ],
    ids=lambda inputs: type(inputs).__name__,
)
def test_unsupported_input_is_a_user_error(inputs, source, tmp_path):
    with pytest.raises(UserError):
        adapt(inputs, IMAGES, out=tmp_path, **FAST_OPTIONS)
    if not isinstance(inputs, tuple | list):  # some of the sequences are invalid only as a labelled source
        with pytest.raises(UserError):
            adapt(source, inputs, out=tmp_path, **FAST_OPTIONS)


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e-9), (-5e4, 1e6), (0, np.geomspace(1e-4, 1e6, 8))])
def test_features_may_have_any_offset_and_scale(offset, scale, tmp_path):
    labels = np.arange(90) % 3
    source, target = (np.eye(3, 8)[labels] + np.random.default_rng(seed).normal(0, 0.1, (90, 8)) for seed in (0, 1))
    adapt((source * scale + offset, labels), target * scale + offset, out=tmp_path, steps=100)
    unscaled = DomainAdapter(steps=100).fit(source, labels, target)
    assert unscaled.score(target, labels) == 1
    assert np.allclose(load(tmp_path).predict_proba(target * scale + offset), unscaled.predict_proba(target), atol=1e-3)


def build_hugging_face_model(cls, **options):
    small_config = {
        "hidden_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "image_size": 32,
    }
    return cls(cls.config_class(num_labels=5, **(options or small_config)))


class Wrapper(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.criterion = network, nn.CrossEntropyLoss()

    def forward(self, images):
        return self.network(images)


NETWORKS = {
    "timm": (lambda: timm.create_model(FAST_OPTIONS["backbone"], num_classes=5), 96),
    "torchvision": (lambda: torchvision.models.resnet18(num_classes=5), 512),
    "a head of several layers": (lambda: torchvision.models.mobilenet_v3_small(num_classes=5), 1024),
    "wrapped": (lambda: nn.DataParallel(torchvision.models.shufflenet_v2_x0_5(num_classes=5)), 1024),
    "custom": (lambda: nn.Sequential(nn.Conv2d(3, 7, 32), nn.Flatten(), nn.Linear(7, 3), nn.Softmax(1)), 7),
    "with a loss": (lambda: Wrapper(nn.Sequential(nn.Conv2d(3, 7, 32), nn.Flatten(), nn.Linear(7, 1))), 7),
    "timm, wrapped": (lambda: Wrapper(timm.create_model(FAST_OPTIONS["backbone"], num_classes=5)), 96),
    "torchvision, wrapped": (lambda: Wrapper(torchvision.models.shufflenet_v2_x0_5(num_classes=5)), 1024),
    "two classifiers": (lambda: build_hugging_face_model(transformers.DeiTForImageClassificationWithTeacher), 24),
    "custom, without a classifier": (lambda: nn.Sequential(nn.Conv2d(3, 7, 32), nn.Flatten(), nn.Linear(7, 9)), 9),
    "ViT": (lambda: build_hugging_face_model(transformers.ViTForImageClassification), 24),
    "bare ViT": (lambda: build_hugging_face_model(transformers.ViTModel), 24),
    "ResNet": (
        lambda: build_hugging_face_model(
            transformers.ResNetForImageClassification, hidden_sizes=[8, 16], depths=[1, 1]
        ),
        16,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_classifier_is_removed_from_a_copy_and_the_run_reloads(name, source, target, tmp_path):
    build_network, expected_width = NETWORKS[name]
    network = build_network()
    original_repr = repr(network)
    run = adapt(source, target, out=tmp_path, backbone=network, size=32, steps=2)
    assert run.model().backbone.width == expected_width
    assert repr(network) == original_repr
    assert load(tmp_path, build_network()).predict(target).equals(run.predict(target))


def save_timm_model(network, directory):
    timm.models._hub.save_for_hf(network, directory, safe_serialization=True)


@pytest.mark.parametrize("scheme", ["local-dir", "hf-hub"])
def test_run_loads_after_its_backbone_files_are_deleted(scheme, source, target, tmp_path, monkeypatch):
    network = timm.create_model(FAST_OPTIONS["backbone"])
    model_directory = tmp_path / "saved"
    save_timm_model(network, model_directory)
    name = f"local-dir:{model_directory}" if scheme == "local-dir" else "hf-hub:owner/saved"
    with monkeypatch.context() as patch:
        patch.setattr(
            timm.models._hub, "hf_hub_download", lambda repo_id, filename, **_: str(model_directory / filename)
        )
        run = adapt(source, target, out=tmp_path / "run", **{**FAST_OPTIONS, "backbone": name})
    shutil.rmtree(model_directory)
    assert torch.equal(load(run.folder).model().backbone.body.conv1[0].weight, network.conv1[0].weight)
    assert run.evaluate(target)["accuracy"] == 100


def test_identity_of_a_local_directory_changes_when_weights_are_replaced(tmp_path):
    network = timm.create_model(FAST_OPTIONS["backbone"])
    save_timm_model(network, tmp_path)
    identity = compute_backbone_identity(f"local-dir:{tmp_path}")
    assert compute_backbone_identity(f"local-dir:{tmp_path}") == identity
    network.conv1[0].weight.data += 1
    save_timm_model(network, tmp_path)
    assert compute_backbone_identity(f"local-dir:{tmp_path}") != identity


def test_identity_of_a_module_depends_on_its_layers_and_buffers():
    network = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).bfloat16()
    identities = [compute_backbone_identity(network)]
    assert compute_backbone_identity(deepcopy(network)) == identities[0]
    network[0].running_mean += 1
    identities.append(compute_backbone_identity(network))
    network[1] = nn.Tanh()
    identities.append(compute_backbone_identity(network))
    assert len(set(identities)) == 3


def test_identity_of_a_module_depends_on_its_forward_method(monkeypatch):
    def negate_output(self, images):
        return -self.network(images)

    network = Wrapper(nn.Flatten())
    identity = compute_backbone_identity(network)
    monkeypatch.setattr(Wrapper, "forward", negate_output)
    assert compute_backbone_identity(network) != identity


def test_fingerprint_equals_the_value_that_released_runs_store():
    layer = nn.Conv2d(3, 2, 8)
    nn.init.constant_(layer.weight, 0.5)
    nn.init.constant_(layer.bias, 1)
    assert make_backbone(layer, 8).compute_fingerprint() == "420c946118732a7371948dd0e67f5960"


def test_backbone_keeps_its_traits_when_its_preprocessing_is_replaced():
    backbone = make_backbone(nn.Conv2d(3, 2, 8), 8)
    assert (
        backbone.replace_preprocessing(backbone.preprocessing).compute_fingerprint() == backbone.compute_fingerprint()
    )


@pytest.mark.parametrize("name", ["resnet50.tv_in1", "resnet5", "local-dir:absent"])
def test_misspelled_backbone_is_not_reported_as_a_network_failure(name):
    with pytest.raises(UserError, match="Unknown backbone|does not name a timm model"):
        make_backbone(name)


def test_imagefolder_of_16_bit_images_is_not_saturated(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.arange(1000, 1064, dtype=np.uint16).reshape(8, 8)).save(tmp_path / "a/1.png")
    assert load_samples(ImageFolder(tmp_path)).items == [tmp_path / "a/1.png"]
    assert np.ptp(load_samples(ImageFolder(tmp_path, torchvision.transforms.ToTensor())).items[0]()) == 255


def test_inputs_of_any_type_can_be_combined_in_a_list(source):
    paths = sorted(source.rglob("*.png"))
    path_strings = [str(path) for path in paths]
    names = list("abcdef")
    assert len(load_samples([paths[:6], paths[6:]])) == 18
    assert len(load_samples((path_strings[:6], path_strings[6:]))) == 18
    assert load_samples([paths[:6], names], labelled=True).labels == names
    assert load_samples([[paths[0], "a"], [paths[1], "b"]], labelled=True).labels == ["a", "b"]
    assert len(load_samples([source, ([IMAGES[0], IMAGES[1].resize((9, 9))], ["a", "b"])], labelled=True)) == 20
    table = datasets.Dataset.from_dict({"image": IMAGES, "label": [name.encode() for name in names]})
    assert load_samples((table["image"], table["label"]), labelled=True).labels == names
    task = build_task([(np.eye(6), LABELS), (np.eye(6), LABELS * 1.0)], [np.eye(6), np.eye(6)[:2]])
    assert list_classes(task.source.labels) == [0, 1, 2]
    assert len(task.target) == 8
