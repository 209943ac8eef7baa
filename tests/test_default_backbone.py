"""A run that was started under an earlier default backbone keeps it when its command is repeated."""

import json
from pathlib import Path

import pytest
from conftest import FAST_OPTIONS

from uda_nb import UserError, adapt
from uda_nb.pipeline import train

EARLIER_DEFAULT = FAST_OPTIONS["backbone"]  # a stand-in for DINOv2-small that needs no download
FORMAT_2_COMMAND = json.loads((Path(__file__).parent / "format_2/int8/command.json").read_text())
OPTION_NAMES = ["size", "steps", "source_batch", "shot_batch", "target_batch", "embedding", "lr", "start_step"]
OPTIONS = {name: FORMAT_2_COMMAND[name] for name in OPTION_NAMES}


@pytest.fixture(autouse=True)
def earlier_default(monkeypatch):
    monkeypatch.setattr(train, "DINOV2_SMALL", EARLIER_DEFAULT)


@pytest.fixture(scope="module")
def current_run(source, target, tmp_path_factory):
    return adapt(source, target, out=tmp_path_factory.mktemp("current"), backbone=EARLIER_DEFAULT, **OPTIONS)


@pytest.fixture
def format_2_directory(current_run, tmp_path):
    """The directory of `current_run`'s command as format 2 wrote it, interrupted before its first checkpoint."""
    hashes = train.RunDirectory(current_run.folder).read_command().hashes
    changes = {"backbone": EARLIER_DEFAULT, "precision": None, "images": hashes.data, "weights": hashes.weights}
    (tmp_path / "command.json").write_text(json.dumps(FORMAT_2_COMMAND | changes))
    return tmp_path


def test_format_2_run_keeps_the_earlier_default(format_2_directory, source, target):
    resumed_summary = adapt(source, target, out=format_2_directory, **OPTIONS).summary
    assert resumed_summary["backbone"] == EARLIER_DEFAULT
    assert adapt(source, target, out=format_2_directory, **OPTIONS).summary == resumed_summary


def test_format_2_run_refuses_another_explicit_backbone(format_2_directory, source, target):
    with pytest.raises(UserError, match="different run.*got backbone='siglip'"):
        adapt(source, target, out=format_2_directory, backbone="siglip", **OPTIONS)


def test_current_run_with_an_explicit_backbone_refuses_the_default(current_run, source, target):
    with pytest.raises(UserError, match="different run.*got backbone='siglip'"):
        adapt(source, target, out=current_run.folder, **OPTIONS)
