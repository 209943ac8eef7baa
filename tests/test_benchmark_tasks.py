"""Tasks with several sources, and targets with some of the classes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import CLASSES, write_class_directories
from hypothesis import given
from hypothesis import strategies as st

from uda_nb import DomainAdapter, UserError
from uda_nb.app.grids import grid
from uda_nb.app.source_free_trials import _list_earlier_targets
from uda_nb.app.studies import outcomes, run_study
from uda_nb.app.tables import table
from uda_nb.app.trials import _get_data_seed
from uda_nb.data import benchmarks
from uda_nb.data.benchmarks import add_validation_split, format_target, load_task, parse_target, register_dataset
from uda_nb.data.samples import normalize_label
from uda_nb.data.tasks import build_task
from uda_nb.training.trainer import Callback

FAST_ARGUMENTS = {"backbone": "small-cnn", "size": 20, "overrides": {"steps": 2, "source_batch": 4, "target_batch": 4}}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("domains")
    for domain, count in {"studio": 2, "web": 3, "phone": 5}.items():
        write_class_directories(root / domain, count)
    return str(root)


def test_sources_are_concatenated_in_the_given_order(dataset):
    source = load_task(dataset, "web+Studio", "phone").source
    assert [path.parents[1].name for path in source.items] == ["web"] * 9 + ["studio"] * 6
    assert source.domain_indices == [0] * 9 + [1] * 6


def test_source_domains_skip_ood_and_unreadable_samples():
    sources = [(np.zeros((4, 2)), ["a", "?", "b", "b"]), (np.ones((2, 2)), ["a", "b"])]
    task = build_task(sources, np.eye(2)).read_inputs(lambda part: replace(part, inputs=part.items))
    source = replace(task.source, inputs=task.source.inputs[1:], decode_errors={0: "it is corrupt"})
    assert replace(task, source=source).build_training_data().source_domains.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("source_count", [1, 3])
def test_batch_gives_the_source_of_each_row(source_count):
    batches = []

    class BatchRecorder(Callback):
        def after_step(self, trainer, losses):
            batches.append(trainer.feed.batch(("plain",)))

    # The first feature is the index of the source.
    sources = [(np.array([[index, 0.0], [index, 1.0]]), ["a", "b"]) for index in range(source_count)]
    adapter = DomainAdapter("source-only", steps=3, standardise=False, weak_dropout=0)
    adapter.fit(sources, target=np.eye(2), shots=(np.full((1, 2), 9.0), ["a"]), callbacks=[BatchRecorder()])
    for batch in batches:
        assert batch.source_domains.tolist() == batch.labelled[: batch.source_count, 0].tolist()
    assert torch.cat([batch.source_domains for batch in batches]).unique().tolist() == list(range(source_count))


def test_partial_target_restricts_every_target_split_and_not_the_source(dataset):
    target = "phone[na, 007]"
    task = add_validation_split(load_task(dataset, "web", target, shots=1), dataset, target, 1, seed=0)
    assert set(task.source.labels) == set(CLASSES)
    assert sorted(task.shots.labels) == ["007", "NA"]
    assert sorted(task.target.labels) == ["007"] * 4 + ["NA"] * 4
    assert set(task.validation.labels) == {"007", "NA"}


def test_partial_target_restricts_the_standard_lists(dataset, monkeypatch):
    register_dataset("listed", dataset)
    monkeypatch.setitem(benchmarks.BENCHMARKS, "listed", replace(benchmarks.BENCHMARKS.pop("listed"), split_group="x"))
    monkeypatch.setattr(benchmarks, "read_standard_split", lambda *_: [(name, "photo 0.png") for name in CLASSES])
    task = add_validation_split(load_task("listed", "web", "phone[NA]", shots=1), "listed", "phone[NA]", 1, seed=0)
    assert task.shots.labels == task.target.labels == task.validation.labels == ["NA"]


@given(st.lists(st.text('ab ,"[]+é', min_size=1).filter(str.strip), min_size=1))
def test_target_string_round_trips_in_any_order(classes):
    domain, parsed_classes = parse_target("demo", format_target("printed", classes))
    assert domain == "printed"
    assert [normalize_label(name) for name in parsed_classes] == sorted(set(map(normalize_label, classes)))


def test_domain_name_takes_precedence_over_the_syntax(tmp_path):
    for domain in ("rgb", "d", "rgb+d", "d[2]"):
        write_class_directories(tmp_path / domain, count=1)
    task = load_task(str(tmp_path), "RGB+D", "d[2]")
    assert len(task.source) == len(task.target) == len(CLASSES)
    with pytest.raises(UserError, match="ambiguous"):
        grid(tmp_path, [(["rgb", "d"], "d[2]")], ["dann"])


def test_domain_name_with_syntax_characters_keeps_its_other_spellings_and_takes_classes(tmp_path):
    for domain in ("C++ v2", "cam [1]", "cam"):
        write_class_directories(tmp_path / domain, count=1)
    assert load_task(str(tmp_path), "c++_v2", "cam[1]").target.items[0].parents[1].name == "cam [1]"
    assert parse_target(str(tmp_path), format_target("cam [1]", ["a[0]", "b"])) == ("cam [1]", ["a[0]", "b"])
    with pytest.raises(UserError, match="ambiguous"):
        grid(tmp_path, [(["C++ v2", "cam"], "cam [1]")], ["dann"])


@pytest.mark.parametrize("target", ["web", "Web", "Web[007]"])
def test_trial_splits_one_domain_by_its_seed_in_any_spelling(dataset, target):
    assert _get_data_seed(grid(dataset, [("web", target)], ["dann"])[2], dataset) == 2


def test_earlier_rounds_use_no_source_or_target_domain(dataset):
    targets = _list_earlier_targets(dataset, "Studio", "phone[007]", seed=0)
    assert {path.parents[1].name for target in targets for path in target.items} == {"web"}
    with pytest.raises(UserError, match="needs a domain besides"):
        _list_earlier_targets(dataset, "studio+web", "phone", seed=0)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("web+web", "phone", "twice"),
        ("web+phone", "phone[NA]", "includes the target"),
        ("web+studoi", "phone", "nearest is 'studio'"),
        ("web", "phone[]", "lists no class"),
        ("web", "phone[cafe noir]", "nearest is 'café noir'"),
    ],
)
def test_invalid_task_is_rejected(dataset, source, target, message):
    with pytest.raises(UserError, match=message):
        load_task(dataset, source, target)


@pytest.mark.parametrize("target_classes", [[], "NA"])
def test_invalid_target_classes_are_rejected(dataset, target_classes):
    with pytest.raises(UserError, match="target_classes"):
        grid(dataset, [("web", "phone")], ["dann"], target_classes=target_classes)


def test_each_task_has_its_own_record_and_column(dataset, tmp_path):
    def make_trials(sources, **arguments):
        return grid(dataset, [(sources, "phone")], ["source-only"], 1, **arguments, **FAST_ARGUMENTS)

    trials = make_trials("web") + make_trials(["web", "studio"]) + make_trials("web", target_classes=["NA", "007"])
    assert run_study("study", trials, tmp_path) == 3
    equivalent_trials = make_trials(["web"]) + make_trials("web", target_classes=["007", "NA"])
    assert run_study("study", equivalent_trials, tmp_path) == 0
    cells = table(outcomes(trials, tmp_path), mean=False).cells
    assert list(cells) == ["web→phone", "web+studio→phone", "web→phone[007,NA]"]
    assert cells.iloc[0].str.endswith("(1)").all()
