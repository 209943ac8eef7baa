"""OOD detection, unrelated targets, and many classes. The features are clusters in 128 dimensions."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from conftest import CLASSES, FAST_OPTIONS, make_image, write_class_directories
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestCentroid

from uda_nb import DomainAdapter, adapt, load
from uda_nb.components.ood_detection import fit_ood_detector, partition_points
from uda_nb.methods.anchor import Anchor
from uda_nb.training.trainer import Callback

pytestmark = pytest.mark.filterwarnings("ignore:Some labels")
CENTERS = np.random.default_rng(0).normal(size=(2000, 128))
SHIFT_DIRECTION = CENTERS[-1]


def sample_features(labels, seed, shift=0.0, noise=0.6):
    gaussian = np.random.default_rng(seed).normal(size=(len(labels), 128))
    return CENTERS[labels] + shift * SHIFT_DIRECTION + noise * gaussian


KNOWN_COUNT = 400
LABELS = np.arange(KNOWN_COUNT) % 8
SOURCE = (sample_features(LABELS, seed=1), LABELS)
KNOWN_FEATURES = sample_features(LABELS, seed=2, shift=0.5)
OOD_FEATURES = sample_features(np.arange(100, 220), seed=3, shift=0.5)
TARGET = np.concatenate([KNOWN_FEATURES, OOD_FEATURES])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return adapt(SOURCE, TARGET, out=tmp_path_factory.mktemp("run"))


class SoftLabelRecorder(Callback):
    def after_fit(self, trainer):
        self.has_soft_label = trainer.method.soft_labels.sum(1) > 0


def test_run_predicts_unknown_class_for_ood_samples(run):
    table = run.predict(TARGET, top=3)
    known_rows, ood_rows = table[:KNOWN_COUNT], table[KNOWN_COUNT:]
    assert list(table)[:7] == ["path", "label", "confidence", "problem", "nearest", "label_2", "confidence_2"]
    assert list(known_rows.label) == list(LABELS)
    assert (ood_rows.label == "?").mean() > 0.9
    assert ood_rows.confidence.max() < known_rows.confidence.min()
    assert table.nearest.isin(range(8)).all()
    assert (table.confidence >= table.confidence_2).all()
    assert (table.nearest != table.label_2).all()
    assert list(run.predict_proba(TARGET).idxmax(axis=1)) == list(table.label)
    assert run.summary["no_class"] == (table.label == "?").sum()


def test_estimator_matches_run_on_ood_samples(run):
    expected = run.predict(TARGET)
    adapter = DomainAdapter().fit(*SOURCE, target=TARGET)
    assert list(adapter.predict(TARGET)) == list(expected.label)
    assert list(adapter.classes_[adapter.predict_proba(TARGET).argmax(1)]) == list(expected.nearest)
    assert adapter.score(TARGET, [*LABELS, *["?"] * len(OOD_FEATURES)]) > 0.98


def test_onnx_export_matches_run_on_ood_samples(run, tmp_path):
    run.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    (probabilities,) = session.run(None, {"features": TARGET.astype(np.float32)})
    assert [classes[index] for index in probabilities.argmax(1)] == list(run.predict(TARGET).label)


def test_ood_samples_are_detected_after_fitting_on_a_target_without_them():
    adapter = DomainAdapter().fit(*SOURCE, target=KNOWN_FEATURES)
    assert (adapter.predict(OOD_FEATURES) == "?").mean() > 0.95
    assert adapter.score(sample_features(LABELS, seed=9, shift=0.5), LABELS) == 1


def test_anchor_excludes_ood_samples_from_training():
    recorder = SoftLabelRecorder()
    DomainAdapter().fit(*SOURCE, target=TARGET, callbacks=[recorder])
    assert recorder.has_soft_label[:KNOWN_COUNT].all()
    assert recorder.has_soft_label[KNOWN_COUNT:].float().mean() < 0.05


def test_closed_set_disables_ood_detection():
    recorder = SoftLabelRecorder()
    adapter = DomainAdapter(closed_set=True).fit(*SOURCE, target=TARGET, callbacks=[recorder])
    assert recorder.has_soft_label.all()
    assert "?" not in adapter.predict(OOD_FEATURES).tolist()


def test_evaluate_reports_each_class_including_unknown(run):
    mislabeled = KNOWN_FEATURES[:1] + 1e-3  # an image of class 0, labeled 1
    features = np.concatenate([KNOWN_FEATURES[:16], OOD_FEATURES[:2], mislabeled])
    metrics = run.evaluate((features, [*LABELS[:16], "?", "?", 1]))
    assert metrics["confusion"][1] == {0: 1, 1: 2}
    assert metrics["confusion"]["?"] == {"?": 2}
    assert metrics["classes"][0] == {"precision": pytest.approx(200 / 3), "recall": 100, "images": 2}
    assert metrics["classes"][1] == {"precision": 100, "recall": pytest.approx(200 / 3), "images": 3}


@pytest.mark.parametrize("example_input", ["shots", "source"])
def test_ood_examples_enable_near_ood_detection(example_input):
    near_ood = sample_features(np.zeros(30, int), seed=4, shift=0.5, noise=0.4) + 0.8 * CENTERS[50]
    examples = (near_ood[:2], ["?", "?"])
    unlabeled_near_ood = near_ood[2:]
    target = np.concatenate([KNOWN_FEATURES, unlabeled_near_ood])
    assert "?" not in DomainAdapter().fit(*SOURCE, target=target).predict(unlabeled_near_ood).tolist()

    inputs = {"X": SOURCE, "shots": examples} if example_input == "shots" else {"X": [SOURCE, examples]}
    adapter = DomainAdapter().fit(target=target, **inputs)
    assert (adapter.predict(unlabeled_near_ood) == "?").mean() > 0.9
    assert adapter.score(KNOWN_FEATURES, LABELS) > 0.99
    assert list(adapter.classes_) == list(range(8))


def test_question_mark_directory_holds_ood_examples(source, target, tmp_path):
    shots = write_class_directories(tmp_path / "shots", 1, dim=True, classes=[*CLASSES[:2], "?"])
    run = adapt(source, target, shots, tmp_path / "run", **FAST_OPTIONS)
    assert len(run.classes) == 3
    assert run.summary["read"]["junk"] == 1
    assert "source-only" not in run.summary["baseline"]
    assert run.predict([make_image(2, 0, dim=True), shots / "?/photo 0.png"]).label[1] == "?"


def test_unrelated_target_lowers_confidence_and_warns(tmp_path):
    """The target's clusters are unrelated to the classes."""
    target = sample_features(np.arange(KNOWN_COUNT) % 5 + 20, seed=5) + 0.02 * CENTERS[LABELS]
    run = adapt(SOURCE, target, out=tmp_path)
    assert run.predict(target).confidence.mean() < 0.4
    assert "unrelated to the source" in run.summary["warnings"][0]
    assert "unrelated to the source" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("method", ["source-only", None])
def test_accuracy_with_many_classes_matches_nearest_centroid(method):
    source_labels = np.arange(3000) % 1000
    target_labels = source_labels[:1000]
    source = sample_features(source_labels, seed=1, noise=1.2)
    target = sample_features(target_labels, seed=2, noise=1.2)
    centroid_accuracy = NearestCentroid().fit(source, source_labels).score(target, target_labels)
    adapter = DomainAdapter(method).fit(source, source_labels, target=target)
    assert adapter.score(target, target_labels) > centroid_accuracy - 0.01


def test_domain_shift_is_not_flagged_as_ood_after_fitting_without_a_target():
    shifted = sample_features(LABELS, seed=2, shift=1.5)
    assert DomainAdapter().fit(*SOURCE).score(shifted, LABELS) > 0.9


def fit_detector(target, shots=KNOWN_FEATURES[:0], ood_examples=KNOWN_FEATURES[:0], source=SOURCE, name_vectors=None):
    features = [torch.tensor(part).float() for part in (source[0], target, shots, ood_examples)]
    return fit_ood_detector(features[0], torch.tensor(source[1]), *features[1:], name_vectors)


def compute_margins(detector, features):
    return detector.compute_margins(torch.tensor(features).float()).numpy()


def make_distant_class(count, seed):
    """Images of class 0 in a style that no source image has."""
    class_component = CENTERS[60] @ np.linalg.pinv(CENTERS[:8]) @ CENTERS[:8]
    return sample_features(np.full(count, 60), seed, shift=0.5) - class_component + 0.2 * CENTERS[0]


DISTANT_CLASS = make_distant_class(50, seed=6)
DISTANT_TARGET = np.concatenate([DISTANT_CLASS, KNOWN_FEATURES[LABELS != 0]])


def test_later_images_are_rejected_at_no_more_than_the_stated_rate():
    labels = np.arange(2000) % 8
    detector = fit_detector(sample_features(labels, seed=7, shift=0.5, noise=np.linspace(0.3, 3, 2000)[:, None]))
    later = sample_features(labels, seed=8, shift=0.5, noise=np.linspace(0.3, 3, 2000)[:, None])
    assert 0 < (compute_margins(detector, later) < 0).mean() < 0.03


def test_only_candidate_for_a_class_is_ambiguous_and_a_second_candidate_is_rejected():
    detector = fit_detector(DISTANT_TARGET)
    assert (compute_margins(detector, DISTANT_TARGET) > 0).all()
    assert detector.find_clusters(torch.tensor(DISTANT_CLASS).float()).all()
    detector = fit_detector(np.concatenate([DISTANT_CLASS, KNOWN_FEATURES]))
    assert (compute_margins(detector, DISTANT_CLASS) < 0).mean() > 0.9


@pytest.mark.parametrize("label", [0, "?"])
def test_ambiguous_cluster_is_named_queried_first_and_settled_by_refine(label, tmp_path):
    run = adapt(SOURCE, DISTANT_TARGET, out=tmp_path / "run", steps=60)
    clusters = run.summary["ambiguous_clusters"]
    assert sum(cluster["images"] for cluster in clusters) == len(DISTANT_CLASS)
    assert all(int(name) < len(DISTANT_CLASS) for cluster in clusters for name in cluster["examples"])
    assert "ambiguous cluster" in run.summary["warnings"][0]
    assert "<h2>Ambiguous clusters" in (run.folder / "report.html").read_text()
    assert run.predict(DISTANT_CLASS).confidence.max() < 0.55

    queries = pd.read_csv(run.folder / "to_label.csv")[: 2 * len(clusters)]
    assert (queries.path < len(DISTANT_CLASS)).all()
    refined_run = run.refine(tmp_path / "refined", (DISTANT_TARGET[queries.path], [label] * len(queries)))
    assert not refined_run.summary["ambiguous_clusters"]
    assert refined_run.predict(DISTANT_TARGET).label.tolist() == [label] * len(DISTANT_CLASS) + list(
        LABELS[LABELS != 0]
    )


# Columns 0 to 31 encode the content, which is all that the names describe. The others encode the style.
IS_CONTENT = np.arange(128) < 32
NAME_VECTORS = torch.tensor(CENTERS[:8] * IS_CONTENT).float()


def test_class_names_lower_the_score_of_images_that_share_only_the_style_of_a_class():
    images = np.where(IS_CONTENT, sample_features(100 + np.arange(KNOWN_COUNT), seed=5), KNOWN_FEATURES)
    without_names = fit_detector(KNOWN_FEATURES)
    with_names = fit_detector(KNOWN_FEATURES, name_vectors=NAME_VECTORS)
    assert (compute_margins(with_names, images) < 0).mean() > (compute_margins(without_names, images) < 0).mean() + 0.3
    assert (compute_margins(with_names, KNOWN_FEATURES) > 0).all()


@pytest.mark.parametrize("cause", ["wrong names", "domain gap"])
def test_unusable_class_names_do_not_change_the_margins(cause):
    shared_direction = torch.tensor(SHIFT_DIRECTION).float()
    name_vectors = NAME_VECTORS.roll(1, 0) if cause == "wrong names" else NAME_VECTORS - shared_direction
    expected = compute_margins(fit_detector(TARGET), TARGET)
    assert np.array_equal(compute_margins(fit_detector(TARGET, name_vectors=name_vectors), TARGET), expected)


def test_detector_with_class_names_is_stored_and_exported(tmp_path, monkeypatch):
    monkeypatch.setattr(Anchor, "read_name_vectors", lambda self, problem: NAME_VECTORS)
    run = adapt(SOURCE, TARGET, out=tmp_path / "run", steps=20, standardise=False)
    assert load(run.folder).model().ood_detector.name_vectors.any()
    expected = pd.read_csv(run.folder / "predictions.csv").confidence
    np.testing.assert_allclose(load(run.folder).predict(TARGET).confidence, expected, atol=1e-4)
    run.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probabilities = session.run(None, {session.get_inputs()[0].name: TARGET.astype(np.float32)})[0]
    np.testing.assert_allclose(probabilities[:, :-1].max(1), expected, atol=1e-4)


def test_stored_detector_of_version_2_predicts_as_before(run, tmp_path):
    shutil.copytree(run.folder, tmp_path / "run")
    path = tmp_path / "run/model.json"
    metadata = json.loads(path.read_text())
    for key in ("ood_detector", "baseline_ood_detector"):
        metadata[key] = {"version": 2, "sizes": metadata[key]["sizes"][:3]}
    path.write_text(json.dumps(metadata))
    assert load(path.parent).predict(TARGET).equals(run.predict(TARGET))


def test_mistaken_ood_labels_do_not_spread():
    detector = fit_detector(KNOWN_FEATURES, ood_examples=KNOWN_FEATURES[[0, 8, 1, 2]])
    assert set(np.flatnonzero(compute_margins(detector, KNOWN_FEATURES) < 0)) <= {0, 8, 1, 2}


@pytest.mark.parametrize("class_size", [1, 2])
def test_later_images_are_accepted_with_a_source_too_small_to_store(class_size):
    source, labels = (values[: 8 * class_size] for values in SOURCE)
    adapter = DomainAdapter(steps=20).fit(source, labels, target=KNOWN_FEATURES)
    assert (adapter.predict(sample_features(LABELS, seed=4, shift=0.5)) == "?").mean() < 0.05


def test_few_shot_source_rejects_no_cluster_without_a_label():
    source, labels = (torch.tensor(values[:40]) for values in SOURCE)
    target = torch.tensor(TARGET).float()
    detector = fit_ood_detector(source.float(), labels, target, target[:0], target[:0])
    assert (detector.prototype_margins >= 0).all()
    assert (detector.find_clusters(target[KNOWN_COUNT:]) > 0).float().mean() > 0.5


def test_exported_directory_gives_no_drift_warning_on_its_target(run, tmp_path, caplog):
    run.export(tmp_path / "model")
    assert (load(tmp_path / "model").predict(TARGET).label == "?").mean() > 0.2
    assert "drift" not in caplog.text


def test_one_class_target_is_related_and_accepted():
    target = KNOWN_FEATURES[LABELS == 3]
    detector = fit_detector(target)
    assert detector.unrelatedness == 0
    assert (compute_margins(detector, KNOWN_FEATURES) > 0.1).all()


@pytest.mark.parametrize("target_count", [1, 2, 3, 7, len(TARGET)])
def test_detector_holds_no_single_image(target_count):
    """Neither copies of an image, nor a lone OOD example, nor a source class of one image may be stored."""
    target = np.repeat(TARGET[:target_count], 3, axis=0)
    lone_images = sample_features(np.array([70, 71]), seed=9)
    source = (np.concatenate([SOURCE[0], lone_images[:1]]), np.append(LABELS, 8))
    detector = fit_detector(target, ood_examples=lone_images[1:], source=source)
    points = detector.center_features(torch.tensor(np.concatenate([target, source[0], lone_images])).float())
    assert (points @ detector.prototypes.T).max() < 0.99
    assert detector.compute_class_scores(points).max() * detector.reference_similarity < 0.99


@given(st.integers(0, 10**6), st.integers(3, 60))
def test_every_group_has_three_points(seed, point_count):
    points = torch.randn(point_count, 4, generator=torch.Generator().manual_seed(seed))
    groups = partition_points(torch.nn.functional.normalize(points))
    assert len(groups) == point_count
    assert groups.bincount().min() >= 3


def test_predict_warns_only_if_a_batch_has_far_more_rejections_than_the_target(run, caplog):
    run.predict(TARGET)
    run.predict(OOD_FEATURES[:5])
    assert "drifted" not in caplog.text
    run.predict(OOD_FEATURES)
    assert "drifted" in caplog.text


def test_source_only_run_is_its_own_baseline(tmp_path):
    run = adapt(SOURCE, TARGET, out=tmp_path, method="source-only")
    assert run.predict(TARGET).equals(run.predict(TARGET, baseline=True))
