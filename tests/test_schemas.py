"""The stored keys of format 3. A change to the keys listed here needs a new format version and a migration."""

import json
import shutil
from dataclasses import fields

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from uda_nb import UserError, adapt, load
from uda_nb.data.images import Preprocessing
from uda_nb.data.tasks import Task
from uda_nb.methods.recipes import Options
from uda_nb.methods.registry import METHODS
from uda_nb.models.model import HeadConfig
from uda_nb.storage import schemas
from uda_nb.storage.migrations import migrate_settings
from uda_nb.storage.run_directory import RunDirectory
from uda_nb.storage.weights import HEAD_SCHEMA
from uda_nb.training.trainer import Callback

TRAINING_SETTINGS = """flip affine color_jitter cutout weak_dropout strong_dropout steps source_batch shot_batch
    target_batch embedding optimiser lr backbone_lr_scale full_lr_top_layers weight_decay schedule whole_frame
    standardise closed_set class_mean_init checkpoint_seconds layer_decay"""
HEAD_SETTINGS = "classifier temperature hidden embedding_relu"
ADVERSARIAL_SETTINGS = "domain_weight discriminator_width"
METHOD_SETTINGS = {
    "source-only": "",
    "dann": ADVERSARIAL_SETTINGS,
    "cdan-e": ADVERSARIAL_SETTINGS,
    "jan": "mmd_weight",
    "mcd": "discrepancy_weight generator_steps",
    "mcc": "confusion_weight confusion_temperature",
    "ent": "entropy_weight",
    "mme": "entropy_weight",
    "self-ensembling": "ensembling_weight balance_weight threshold decay",
    "fixmatch": "threshold pseudo_label_weight",
    "tpn": "transfer_weight start_step threshold momentum",
    "adr": "discrepancy_weight generator_steps critic_dropout",
    "ape": "attract_weight perturb_weight radius entropy_limit",
    "sda-tcl-origin": f"{ADVERSARIAL_SETTINGS} tcl_weight sda_weight start_step threshold momentum",
    "sda-tcl": f"""{ADVERSARIAL_SETTINGS} alpha beta target_weight start_step refresh_every look_ahead center_lr
        push_target centers gap_weight""",
    "cdac": """aac_weight pseudo_label_weight consistency_weight top_k threshold ramp_steps consistency_classes
        unaugmented_teacher""",
    "anchor": """rounds anchor_weight neighbors shrinkage prior_count shared_shift discount_gap initial_fraction
        propagation_alpha logit_scale start_step source_prediction_weight name_weight ood_margin required_support""",
}
# The modules and buffers that a method adds to a checkpoint, beside its backbone and head.
METHOD_STATE = {
    "dann": "discriminator",
    "cdan-e": "discriminator feature_map class_map",
    "mcd": "second",
    "adr": "second",
    "self-ensembling": "teacher",
    "tpn": "prototypes",
    "sda-tcl-origin": "discriminator means",
    "sda-tcl": "discriminator source_centers bank",
    "anchor": "soft_labels",
}
ALL_SETTINGS = f"{TRAINING_SETTINGS} {HEAD_SETTINGS} {METHOD_SETTINGS['anchor']}"
STORED_KEYS = {
    "model.json": """format_version classes checksums columns shots backbone plan preprocessing module_rules
        shared_backbone base_fingerprint head baseline_head ood_detector baseline_ood_detector calibration
        baseline_calibration""",
    "model.json:preprocessing": "size resize mean std margin rules keep_aspect_ratio interpolation",
    "model.json:ood_detector": "version sizes",
    "model.json:head": f"width classes embedding {HEAD_SETTINGS}",
    "command.json": "format_version method backbone tune recipe seed size precision names refine settings hashes",
    "command.json:hashes": "data weights",
    "command.json:settings": ALL_SETTINGS,
    "inputs.json": "format_version options files dataset directory model",
    "inputs.json:options": "method backbone tune recipe size seed precision names settings",
    "inputs.json:files": "source target shots ood",
    "inputs.json:files:source": "paths names labels hashes ignored",
    "run.json": """format_version method backbone tune recipe seed steps settings baseline hardware seconds
        train_seconds disagreements no_class ambiguous_clusters confidence calibration accepted warnings read
        skipped""",
    "run.json:settings": ALL_SETTINGS,
    "run.json:read": "source target",
    "source_keys.json": "format_version hashes",
}
OOD_DETECTOR_TENSORS = """origin whitening_matrix source_means reference_similarity prototypes prototype_margins
    prototype_clusters median_similarity threshold unrelatedness"""
HEAD_TENSORS = """embed.0.weight embed.1.weight embed.1.bias embed.1.running_mean embed.1.running_var
    embed.1.num_batches_tracked classifier.weight classifier.bias"""
READERS = {
    "model.json": RunDirectory.read_metadata,
    "command.json": RunDirectory.read_command,
    "inputs.json": RunDirectory.read_inputs,
    "run.json": RunDirectory.read_summary,
    "source_keys.json": RunDirectory.read_source_hashes,
}


class Interrupt(Callback):
    def after_step(self, trainer, losses):
        raise KeyboardInterrupt


def write_first_checkpoint(directory, method="anchor", **settings):
    """Train on four feature vectors, and stop after the checkpoint of the first step."""
    source = (np.eye(4), list("abcd"))
    with pytest.raises(KeyboardInterrupt):
        adapt(
            source, np.eye(4), out=directory, method=method, checkpoint_seconds=0, callbacks=[Interrupt()], **settings
        )
    return directory / "checkpoint-0.pt"


def edit_json(path, edit):
    stored = json.loads(path.read_text())
    edit(stored)
    path.write_text(json.dumps(stored))


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run.folder, tmp_path / "copy")


@pytest.mark.parametrize("location", STORED_KEYS)
def test_new_run_has_the_listed_keys(location, finished_run):
    file_name, *parent_keys = location.split(":")
    stored = json.loads((finished_run.folder / file_name).read_text())
    assert stored["format_version"] == 4
    for key in parent_keys:
        stored = stored[key]
    assert set(stored) == set(STORED_KEYS[location].split())


def test_new_weights_have_the_listed_keys(finished_run):
    weights = safe_open(finished_run.folder / "model.safetensors", "pt")
    expected = {f"backbone.body.{name}" for name in finished_run.model().backbone.body.state_dict()}
    for prefix in ("", "baseline_"):
        expected.update(f"{prefix}head.{name}" for name in HEAD_TENSORS.split())
        expected.update(f"{prefix}ood_detector.{name}" for name in OOD_DETECTOR_TENSORS.split())
    assert set(weights.keys()) == expected
    assert weights.metadata() == {"format_version": "4"}


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if not method.is_source_free])
def test_new_checkpoint_has_the_listed_keys_and_settings(method, tmp_path):
    settings = {"sda-tcl": {"centers": "separate"}, "cdan-e": {"embedding": 2048}}.get(method, {})  # optional tensors
    checkpoint = torch.load(write_first_checkpoint(tmp_path, method, **settings))
    assert set(checkpoint) == {"format_version", "method", "optimizer", "scaler", "step", "seconds", "history"}
    assert checkpoint["format_version"] == 4
    assert {name.partition(".")[0] for name in checkpoint["method"]} == {"head", *METHOD_STATE.get(method, "").split()}
    stored_settings = json.loads((tmp_path / "command.json").read_text())["settings"]
    assert set(stored_settings) == set(f"{TRAINING_SETTINGS} {HEAD_SETTINGS} {METHOD_SETTINGS[method]}".split())


@pytest.mark.parametrize(
    ("schema", "cls", "unstored"),
    [
        (schemas.PREPROCESSING_SCHEMA, Preprocessing, set()),
        (HEAD_SCHEMA, HeadConfig, set()),
        (schemas.OPTIONS_SCHEMA, Options, {"device", "log", "compile"}),
        (schemas.COMMAND_SCHEMA, schemas.Command, set()),
        (schemas.SUMMARY_SCHEMA, schemas.RunSummary, {"scores", "baseline_scores"}),
    ],
)
def test_schema_covers_every_field(schema, cls, unstored):
    assert {field.name for field in fields(cls)} == schema.keys.keys() | unstored


def test_summary_counts_every_part_of_a_task():
    counts = dict.fromkeys([field.name for field in fields(Task) if field.name != "model_classes"], 1)
    summary = schemas.RunSummary("anchor", "siglip", "head", "tuned", 0, 1, {}, read_counts=counts)
    assert set(schemas.encode_summary(summary)["read"]) == {"source", "target", "shots", "test", "validation", "junk"}


@pytest.mark.parametrize("file_name", READERS)
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stored: stored.popitem(), "lacks the key"),
        (lambda stored: stored.update(extra=1), r"unknown keys \['extra'\]"),
        (lambda stored: stored.update(format_version=5), "format_version=5.*upgrade"),
    ],
    ids=["missing key", "unknown key", "later format"],
)
def test_invalid_file_is_refused(file_name, edit, message, run_copy):
    edit_json(run_copy / file_name, edit)
    with pytest.raises(UserError, match=f"{file_name}.*{message}"):
        READERS[file_name](RunDirectory(run_copy))


@pytest.mark.parametrize("file_name", READERS)
def test_file_that_is_not_an_object_is_refused(file_name, run_copy):
    (run_copy / file_name).write_text("7")
    with pytest.raises(UserError, match=f"{file_name} is corrupt"):
        READERS[file_name](RunDirectory(run_copy))


def test_head_that_lacks_a_key_is_refused(run_copy):
    edit_json(run_copy / "model.json", lambda stored: stored["head"].pop("embedding_relu"))
    with pytest.raises(UserError, match=r"lacks the keys \['embedding_relu'\]"):
        load(run_copy).model()


def test_renamed_setting_does_not_resume_a_different_run(tmp_path):
    def rename_setting(stored):
        stored["settings"]["rate"] = stored["settings"].pop("lr")

    write_first_checkpoint(tmp_path, lr=0.5)
    edit_json(tmp_path / "command.json", rename_setting)
    with pytest.raises(UserError, match="created with rate=0.5, no lr; got lr=0.001, no rate"):
        write_first_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stored: stored.update(format_version=5), "upgrade"),
        (lambda stored: stored.pop("scaler"), "lacks the keys"),
        (lambda stored: stored["method"].pop("soft_labels"), "does not match Anchor"),
    ],
)
def test_invalid_checkpoint_is_refused(edit, message, tmp_path):
    path = write_first_checkpoint(tmp_path)
    checkpoint = torch.load(path)
    edit(checkpoint)
    torch.save(checkpoint, path)
    with pytest.raises(UserError, match=message):
        write_first_checkpoint(tmp_path)


@given(st.dictionaries(st.sampled_from(["trust", "hedge", "neighbours", "centres", "plain_teacher"]), st.integers()))
def test_migration_keeps_the_fields_of_an_unrelated_plugin(plugin_settings):
    migrated = migrate_settings({"rectified": True, **plugin_settings}, version=2)
    assert migrated == {"embedding_relu": True, "layer_decay": 1.0, **plugin_settings}


def test_migration_renames_the_inherited_fields_of_a_subclass(request):
    run_path = request.path.with_name("format_2") / "refined/run.json"
    settings = json.loads(run_path.read_text())["settings"]
    migrated = migrate_settings({**settings, "gamma": 0.1}, version=2)
    assert set(migrated) == {*ALL_SETTINGS.split(), "gamma"}
    assert migrated["propagation_alpha"] == settings["trust"]


def test_unfinished_run_of_format_3_resumes_with_the_default_that_it_stored(tmp_path):
    write_first_checkpoint(tmp_path, "tpn", transfer_weight=0.25, steps=4)

    def convert_to_format_3(command):
        command["format_version"] = 3
        del command["settings"]["layer_decay"]

    edit_json(tmp_path / "command.json", convert_to_format_3)
    run = adapt((np.eye(4), list("abcd")), np.eye(4), out=tmp_path, method="tpn", checkpoint_seconds=0, steps=4)
    assert run.summary["settings"]["transfer_weight"] == 0.25
