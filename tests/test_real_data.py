"""The benchmark protocols, and adaptation on real data."""

import json

import pytest
from conftest import require_data

from uda_nb.data.benchmarks import BENCHMARKS, DatasetSpec, get_domain_directory, load_task, read_standard_split
from uda_nb.data.inputs import load_samples
from uda_nb.data.manifests import write_csv


@require_data("MNIST", "usps")
def test_digit_protocols_have_expected_sizes():
    small = load_task("digits", "usps", "mnist")
    full = load_task("digits-full", "mnist", "usps", shots=3)
    assert [len(part) for part in (small.source, small.target, small.test)] == [1800, 2000, 10_000]
    assert [len(part) for part in (full.source, full.target, full.shots, full.test)] == [60_000, 7261, 30, 2007]


@require_data("MNIST", "usps")
def test_sda_tcl_adapts_usps_to_mnist(run_cli, tmp_path):
    assert run_cli("run", "digits", "usps", "mnist", "--method", "sda-tcl", "--steps", 130, "--out", tmp_path)[0] == 0
    summary = json.loads((tmp_path / "run.json").read_text())
    assert summary["accuracy"] > max(90, summary["source_only_accuracy"])
    assert summary["test_accuracy"] > 90


@require_data("office31", "ssda_splits")
@pytest.mark.parametrize(("shots", "labelled_count"), [(1, 31), (3, 93)])
def test_office31_standard_lists_partition_target(shots, labelled_count):
    task = load_task("office31", "webcam", "amazon", shots)
    assert (len(task.source), len(task.shots), len(task.target)) == (795, labelled_count, 2817 - labelled_count)
    assert len(set(task.shots.labels)) == 31
    assert set(task.shots.names).isdisjoint(task.target.names)


@require_data("ssda_splits")
@pytest.mark.parametrize(("group", "domain", "class_count"), [("office_home", "Real", 65), ("multi", "sketch", 126)])
def test_three_shot_lists_cover_every_class(group, domain, class_count):
    entries = read_standard_split(group, f"labeled_target_images_{domain}_3")
    assert len(entries) == 3 * class_count
    assert len({label for label, _ in entries}) == class_count


@require_data("office31")
def test_default_method_beats_source_only_on_photos(run_cli, tmp_path, monkeypatch):
    """Adapt from a fifth of Amazon to half of Webcam, because extracting features takes most of the time."""
    manifests = {}
    for domain, stride in {"amazon": 5, "webcam": 2}.items():
        samples = load_samples(get_domain_directory("office31", domain), labelled=True)
        manifests[domain] = tmp_path / f"{domain}.csv"
        write_csv(manifests[domain], ["path", "label"], list(zip(samples.names, samples.labels, strict=True))[::stride])
    monkeypatch.setitem(BENCHMARKS, "subset", DatasetSpec(dict.fromkeys(manifests, 0), domain_paths=manifests))

    flags = ["--backbone", "resnet18.a1_in1k", "--size", 96, "--steps", 200, "--out", tmp_path / "run"]
    assert run_cli("run", "subset", "amazon", "webcam", *flags)[0] == 0
    summary = json.loads((tmp_path / "run/run.json").read_text())
    assert summary["accuracy"] > summary["source_only_accuracy"] + 3 > 25
