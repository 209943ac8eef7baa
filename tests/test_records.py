"""Which study records match a trial, and which files are rejected."""

import importlib
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from uda_nb import UserError
from uda_nb.app import trials as trials_module
from uda_nb.app.grids import STUDIES, grid, study_trials
from uda_nb.app.studies import outcomes, run_study
from uda_nb.app.trials import compute_identities
from uda_nb.methods import recipes
from uda_nb.methods.registry import METHODS
from uda_nb.storage import record_migrations, records
from uda_nb.storage.migrations import FORMAT_VERSION
from uda_nb.storage.plugin_hash import BUILTIN_METHOD_NAMES, compute_plugin_hash
from uda_nb.storage.record_migrations import compute_format_2_hash
from uda_nb.storage.records import RecordStore
from uda_nb.training.method import Method

TESTS = Path(__file__).parent
RESULTS = TESTS.parent / "nbs/2_experiments/results"
DEMO = [("printed", "handwritten")]
PLUGIN = """
from dataclasses import dataclass
from uda_nb.training.method import Method
import helpers

SCALE = 1


def scale(loss):
    return SCALE * helpers.transform(loss)


@dataclass(eq=False)
class Plugin(Method):
    gamma: float = 1.0

    def losses(self, batch):
        'A docstring.'
        return {"labelled": 1.0 * scale(self.labelled_losses(batch)["labelled"])}  # a comment
"""
LOSS_EDIT = ("1.0 * scale", "2.0 * scale")


@pytest.fixture
def define_plugin(tmp_path, monkeypatch):
    """Register the `Plugin` of some source as "mine", from a file or as if typed at a prompt. Returns its hash."""
    monkeypatch.syspath_prepend(tmp_path)
    numbers = iter(range(100))

    def define(source, transform="loss", from_file=True):
        suffix = f"{tmp_path.name}_{next(numbers)}"
        (tmp_path / f"helpers_{suffix}.py").write_text(f"def transform(loss):\n    return {transform}\n")
        source = source.replace("import helpers", f"import helpers_{suffix} as helpers")
        (tmp_path / f"plugin_{suffix}.py").write_text(source)
        importlib.invalidate_caches()
        if from_file:
            namespace = vars(importlib.import_module(f"plugin_{suffix}"))
        else:
            namespace = {"__name__": "__main__"}
            exec(source, namespace)
        monkeypatch.setitem(METHODS, "mine", namespace["Plugin"])
        return compute_plugin_hash(namespace["Plugin"])

    return define


def make_trials(method="source-only", **shared):
    return grid("demo", DEMO, [method], 1, overrides={"steps": 2}, **shared)


def make_photo_trials(backbone):
    """One trial on the 16 px images of the format 2 fixtures."""
    shared = {"backbone": backbone, "size": 16, "overrides": {"steps": 2}}
    return grid(TESTS / "format_2/photos", [("studio", "phone")], ["source-only"], 1, **shared)


def make_module(activation=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), activation())


def is_recorded(trials, directory):
    return outcomes(trials, directory).accuracy.notna().all()


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_record_is_keyed_by_module_weights_and_architecture(tmp_path):
    module = make_module()
    assert run_study("study", make_photo_trials(module), tmp_path) == 1
    assert is_recorded(make_photo_trials(make_module()), tmp_path)
    assert not is_recorded(make_photo_trials(make_module(nn.ReLU)), tmp_path)

    nn.init.zeros_(module[0].weight)
    assert run_study("study", make_photo_trials(module), tmp_path) == 1
    original, constant = read_lines(tmp_path / "study.jsonl")
    assert original["calibration_error"] != constant["calibration_error"], "the cached features were reused"


def test_record_is_keyed_by_local_dir_weights(tmp_path):
    directory = shutil.copytree(TESTS / "format_2/backbones/resnet", tmp_path / "backbone")
    trials = make_photo_trials(f"local-dir:{directory}")
    assert [run_study("study", trials, tmp_path) for _ in range(2)] == [1, 0]

    weights = load_file(directory / "model.safetensors")
    weights = {name: -tensor if tensor.ndim > 1 else tensor for name, tensor in weights.items()}
    (directory / "model.safetensors").unlink()
    save_file(weights, directory / "model.safetensors")
    assert run_study("study", trials, tmp_path) == 1


def test_outcomes_hashes_each_backbone_and_method_once(define_plugin, tmp_path, monkeypatch):
    define_plugin(PLUGIN)
    hashed = []
    monkeypatch.setattr(trials_module, "compute_backbone_identity", lambda module: hashed.append(module) or "hash")
    monkeypatch.setattr(records, "compute_plugin_hash", lambda cls: hashed.append(cls) or "hash")
    module = make_module()
    assert len(outcomes(grid("demo", DEMO, ["mine"], 5, backbone=module), tmp_path)) == 5
    assert hashed == [METHODS["mine"], module]


def test_builtin_record_is_keyed_by_version_and_not_by_source(monkeypatch):
    trials = [trial for trial in study_trials("cdac-digits") if trial.method == "cdac"]
    monkeypatch.setattr(METHODS["cdac"], "refactored_step", lambda self: None, raising=False)
    assert is_recorded(trials, RESULTS)
    monkeypatch.setattr(METHODS["cdac"], "version", METHODS["cdac"].version + 1)
    assert outcomes(trials, RESULTS).accuracy.isna().all()


def test_every_builtin_method_has_a_stored_name():
    builtin_methods = {cls: name for name, cls in METHODS.items() if cls.__module__.startswith("uda_nb.")}
    assert builtin_methods == BUILTIN_METHOD_NAMES


def test_class_registered_under_another_builtin_name_does_not_match(tmp_path, monkeypatch):
    run_study("study", make_trials("ent"), tmp_path)
    monkeypatch.setitem(METHODS, "ent", METHODS["mme"])
    assert not is_recorded(make_trials("ent"), tmp_path)


@pytest.mark.parametrize("from_file", [True, False])
def test_plugin_hash_changes_with_the_class_and_its_dependencies(define_plugin, from_file):
    edits = [LOSS_EDIT, ("1.0 * scale", "-1.0 * scale"), ("SCALE = 1", "SCALE = 2"), ("SCALE *", "SCALE +")]
    original_hash = define_plugin(PLUGIN, from_file=from_file)
    edited_hashes = [define_plugin(PLUGIN.replace(*edit), from_file=from_file) for edit in edits]
    edited_hashes.append(define_plugin(PLUGIN, "loss**2", from_file))
    assert len({original_hash, *edited_hashes}) == 6
    assert define_plugin(PLUGIN.replace("a comment", "another"), from_file=from_file) == original_hash


def test_plugin_hash_changes_with_global_objects(define_plugin):
    expressions = [
        *("torch.ones(2)", "torch.zeros(2)", "F.mse_loss", "F.l1_loss"),
        *("partial(F.relu, inplace=True)", "partial(F.relu)"),
        *("torch.nn.CrossEntropyLoss()", "torch.nn.CrossEntropyLoss(label_smoothing=0.2)"),
    ]
    imports = "import torch, torch.nn.functional as F\nfrom functools import partial\n"
    sources = [PLUGIN.replace("SCALE = 1", f"{imports}SCALE = {expression}") for expression in expressions]
    assert len({define_plugin(source) for source in sources * 2}) == len(expressions)


@pytest.mark.parametrize("compute", [compute_plugin_hash, compute_format_2_hash])
def test_plugin_hash_depends_on_base_versions_and_not_on_library_source(compute, monkeypatch):
    class MmePlugin(METHODS["mme"]):
        pass

    class EntPlugin(METHODS["ent"]):
        pass

    original_hash = compute(MmePlugin)
    assert compute(EntPlugin) != original_hash
    monkeypatch.setattr(METHODS["mme"], "losses", lambda self, batch: {})
    monkeypatch.setattr(METHODS["mme"], "__module__", "uda_nb.methods.moved")
    assert compute(MmePlugin) == original_hash
    for base in (METHODS["mme"], Method):
        with monkeypatch.context() as patch:
            patch.setattr(base, "version", 2)
            assert compute(MmePlugin) != original_hash


def test_trial_reruns_after_a_change_to_hardware_code_or_settings(define_plugin, tmp_path, monkeypatch):
    trials = make_trials("mine")

    def count_runs(precision="float32", rerun=False):
        return run_study("mine", trials, tmp_path, precision=precision, rerun=rerun)

    define_plugin(PLUGIN)
    assert [count_runs(), count_runs(), count_runs(rerun=True), count_runs("bfloat16")] == [1, 0, 1, 1]
    assert outcomes(trials, tmp_path, precision="fp32").precision[0] == "float32"
    assert outcomes(trials, tmp_path, device="cuda").accuracy.isna().all()
    define_plugin(PLUGIN.replace("A docstring", "Another docstring"))
    assert count_runs() == 0
    for edit in [
        ("gamma: float = 1.0", "gamma: float = 2.0"),
        ("    gamma", "    beta: int = 3\n    gamma"),
        LOSS_EDIT,
    ]:
        define_plugin(PLUGIN.replace(*edit))
        assert not is_recorded(trials, tmp_path)
        assert count_runs() == 1
    monkeypatch.setitem(recipes.RECIPES["digits"], "lr", 0.1)
    assert [count_runs(), count_runs()] == [1, 0]


def test_setting_that_is_missing_from_a_record_is_an_error(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class ExtendedTraining(recipes.Training):
        smoothing: float = 0.0

    shutil.copy(RESULTS / "cdac-digits.jsonl", tmp_path)
    monkeypatch.setattr(recipes, "Training", ExtendedTraining)
    with pytest.raises(UserError, match="smoothing.*Migrate"):
        outcomes(study_trials("cdac-digits"), tmp_path)


@pytest.mark.parametrize("key", ["validate", "images", "version", "code", "weights", "time", "accuracy"])
def test_record_with_a_missing_key_is_rejected(key, tmp_path):
    valid, invalid = read_lines(RESULTS / "sda-tcl-finetuned.jsonl")
    del invalid[key]
    write_lines(tmp_path / "study.jsonl", [valid, invalid])
    with pytest.raises(UserError, match=f"Line 2 of .*study.jsonl.*'{key}'"):
        RecordStore(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"), [({"extra": 1}, "'extra'"), ({"format": 99}, "format=99.*upgrade"), ({"seed": []}, "seed")]
)
def test_record_with_an_invalid_key_is_rejected(changes, message, tmp_path):
    record = read_lines(RESULTS / "sda-tcl-finetuned.jsonl")[0]
    write_lines(tmp_path / "study.jsonl", [{**record, **changes}])
    with pytest.raises(UserError, match=message):
        RecordStore(tmp_path)


@pytest.mark.parametrize("content", [b'{"dataset": "de', b"[1]", b"3", b"{}", b"\xff\xfe\xfd"])
def test_corrupt_file_is_rejected(content, tmp_path):
    (tmp_path / "study.jsonl").write_bytes(content)
    with pytest.raises(UserError, match="Line 1 of .*study.jsonl"):
        RecordStore(tmp_path)


def test_format_1_records_match_and_are_not_rewritten(define_plugin, tmp_path):
    """Commit 477c576 wrote `format_1/records.jsonl` from these trials. It is never regenerated."""
    path = Path(shutil.copy(TESTS / "format_1/records.jsonl", tmp_path / "mine.jsonl"))
    original_text = path.read_text()
    expected = [line["accuracy"] for line in read_lines(path)]
    define_plugin(PLUGIN)
    shared = {"recipe": ["tuned", "paper"], "backbone": "digit-cnn", "overrides": {"steps": 2}}
    trials = grid("demo", DEMO, ["S+T", "sda-tcl", "mine"], 1, **shared)
    assert outcomes(trials, tmp_path).accuracy.tolist() == expected
    assert run_study("mine", trials, tmp_path, device="cpu", precision="float32") == 0
    assert outcomes(trials, tmp_path).accuracy.tolist() == expected
    define_plugin(PLUGIN.replace(*LOSS_EDIT))
    assert outcomes(trials, tmp_path).accuracy.isna().tolist() == [False, False, True] * 2
    assert path.read_text().startswith(original_text)


def test_format_1_record_that_format_2_copied_matches(tmp_path):
    record = read_lines(TESTS / "format_1/records.jsonl")[0]
    record.update(method="source-only", backbone="digit-cnn", tune="all", device="cpu", precision="float32", time=1)
    record["code"] = record_migrations._FORMAT_2_METHOD_HASHES["source-only"]
    record["settings"]["full_rate_top"] = False
    write_lines(tmp_path / "study.jsonl", [record])
    assert is_recorded(make_trials(), tmp_path)


@pytest.mark.parametrize(
    ("changes", "backbone", "expected"),
    [
        ({}, "test_resnet.r160_in1k", True),
        ({"code": "0123456789ab"}, "test_resnet.r160_in1k", False),
        ({"backbone": "test_resnet"}, "test_resnet", True),
        ({"backbone": "custom"}, make_module(), False),
        ({"backbone": "local-dir:backbones/resnet"}, "local-dir:backbones/resnet", False),
    ],
)
def test_format_2_record_matches_only_known_code_and_weights(changes, backbone, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(TESTS / "format_2")
    (record,) = read_lines(Path("results/directory.jsonl"))
    write_lines(tmp_path / "study.jsonl", [{**record, **changes}])
    overrides = {name: record["settings"][name] for name in ("embedding", "lr", "steps")}
    overrides.update(source_batch=8, shot_batch=4, target_batch=8)
    trials = grid(
        "./photos", [("studio", "phone")], ["source-only"], 1, backbone=backbone, size=16, overrides=overrides
    )
    assert is_recorded(trials, tmp_path) == expected


def test_record_of_an_untagged_timm_name_is_keyed_by_the_default_tag(tmp_path, monkeypatch):
    trials = make_photo_trials("test_resnet")
    run_study("study", trials, tmp_path)
    assert is_recorded(trials, tmp_path)
    retagged = replace(timm.models.get_pretrained_cfg("test_resnet"), tag="newer")
    monkeypatch.setattr(timm.models, "get_pretrained_cfg", lambda name: retagged)
    assert not is_recorded(trials, tmp_path)


@pytest.mark.parametrize(
    ("backbone", "method", "expected"),
    [("siglip", "anchor", 2), ("siglip", "source-only", 3), ("resnet18", "anchor", 3)],
)
def test_record_of_ood_detector_2_stays_valid_unless_it_read_class_names(backbone, method, expected):
    record = {"format": 4, "backbone": backbone, "method": method, "ood_detector": 2}
    assert record_migrations.migrate_record(record)["ood_detector"] == expected


def test_every_cell_has_a_committed_record_and_every_cpu_record_is_used():
    store = RecordStore(RESULTS)
    trials = [trial for name in STUDIES for trial in study_trials(name)]
    matches = [
        store.find(identity, precisions=[trial.precision] if trial.precision else [])
        for trial, identity in zip(trials, compute_identities(trials), strict=True)
    ]
    assert [trial for trial, record in zip(trials, matches, strict=True) if trial.seed == 0 and not record] == []

    lines = [line for path in RESULTS.glob("*.jsonl") for line in read_lines(path)]
    assert {line["format"] for line in lines} == {FORMAT_VERSION}
    matched_lines = {json.dumps(record) for record in matches}
    assert [line for line in lines if line["device"] == "cpu" and json.dumps(line) not in matched_lines] == []
