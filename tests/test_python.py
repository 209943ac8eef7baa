"""The Python interface: `adapt`, `load` and the estimator."""

import inspect
import os
import pickle
import random
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from conftest import CLASSES, FAST_OPTIONS, make_image
from joblib import parallel_config
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, RobustScaler, StandardScaler

import uda_nb
from uda_nb import DomainAdapter, UserError, adapt, load
from uda_nb.app import cli
from uda_nb.app.trials import Trial, run_trial
from uda_nb.data.digits import handwritten_digits, printed_digits
from uda_nb.methods.recipes import Options
from uda_nb.training import trainer
from uda_nb.training.trainer import Callback

Y = np.arange(120) % 12
X = np.eye(12)[Y] + np.random.default_rng(0).normal(0, 0.05, (120, 12))
FRAME = pd.DataFrame(X, index=[f"row {index}" for index in range(120)], columns=list("abcdefghijkl"))


class TargetRecorder(Callback):
    """Keeps the target features that reach training."""

    def before_fit(self, trainer):
        self.target = trainer.problem.target


@pytest.mark.parametrize(
    ("function", "omitted_options"),
    [(adapt, set()), (cli.adapt, set()), (cli.run, {"names"}), (DomainAdapter, {"log", "compile"})],
)
def test_public_signature_matches_options(function, omitted_options):
    parameters = inspect.signature(function).parameters
    task_parameters = {"dataset", "source", "target", "shots", "also_source", "also_target", "images"}
    task_parameters |= {"model", "classes", "architecture", "preprocessing"}
    other_parameters = {"out", "callbacks", "plugin", "context", "settings", "steps", "closed_set"}
    actual = {name: parameters[name].default for name in parameters.keys() - task_parameters - other_parameters}
    expected = {name: getattr(Options(), name) for name in Options.list_keywords() if name not in omitted_options}
    assert actual == expected


def test_adapt_trial_and_estimator_train_the_same_model(tmp_path):
    source = printed_digits()
    target = handwritten_digits()
    options = {"method": "dann", "backbone": "digit-cnn", "seed": 3, "steps": 8}
    run = adapt(source, target, out=tmp_path, **options)
    adapter = DomainAdapter(**options).fit(source.items, source.labels, target=target.items)
    torch.testing.assert_close(adapter.model_.head.state_dict(), run.model().head.state_dict(), atol=0, rtol=0)
    record = run_trial(Trial("demo", "printed", "handwritten", "dann", seed=3, overrides={"steps": 8}))
    assert record["calibration_error"] == pytest.approx(run.evaluate(target)["calibration_error"], abs=1e-4)


@pytest.mark.parametrize("labels", [Y, Y * 2.0, Y > 5, Y.astype(str), np.array(list("aBcDeFgHiJkL"))[Y], pd.Series(Y)])
def test_predictions_have_the_type_of_the_labels(labels, tmp_path):
    adapt((X, labels), X, out=tmp_path, steps=100)
    run = load(tmp_path)
    assert (run.predict(X).label == labels).all()
    assert (run.predict_proba(X).idxmax(axis=1) == labels).all()
    assert run.evaluate((X + 0.01, labels))["accuracy"] == 100

    adapter = DomainAdapter(steps=100).fit(X, labels, target=X)
    assert adapter.score(X, labels) == 1
    assert np.array_equal(adapter.classes_, np.unique(labels))
    assert (adapter.classes_[adapter.predict_proba(X).argmax(1)] == labels).all()


def test_unreadable_image_keeps_its_row_and_labels_stay_integers(tmp_path):
    paths = pd.Series([tmp_path / "corrupt.png", tmp_path / "valid.png"], index=[7, 5])
    paths[7].touch()
    make_image(1, 0).save(paths[5])
    labels = np.arange(9) % 3
    images = [make_image(label, index) for index, label in enumerate(labels)]

    run = adapt((images, labels), images, out=tmp_path / "run", **FAST_OPTIONS)
    assert repr(run.predict(paths).label.to_dict()) == "{7: None, 5: 1}"
    assert run.predict_proba(paths).sum(axis=1, min_count=1).isna().to_dict() == {7: True, 5: False}
    with pytest.raises(UserError, match="corrupt.png cannot be labelled"):
        DomainAdapter(**FAST_OPTIONS).fit(images, labels, images).predict(paths)


@pytest.mark.parametrize("frame", [FRAME, pd.DataFrame(X)])
def test_dataframe_keeps_its_index_and_is_matched_by_column_name(frame, tmp_path):
    reordered = frame.iloc[:, ::-1].assign(note="text")
    adapt((frame, Y), reordered, shots=(reordered[:12], Y[:12]), out=tmp_path, steps=100)
    run = load(tmp_path)
    assert run.predict(reordered).label.equals(pd.Series(Y, frame.index))
    pd.testing.assert_frame_equal(run.predict_proba(reordered), run.predict_proba(frame))
    assert run.evaluate((frame.iloc[:, ::-1] + 0.01, Y))["accuracy"] == 100
    assert run.evaluate((X + 0.01, Y))["accuracy"] == 100
    assert DomainAdapter(steps=100).fit(frame, Y, reordered).score(reordered, Y) == 1


def test_missing_column_is_named_in_the_error():
    with pytest.raises(UserError, match="'c'"):
        DomainAdapter().fit(FRAME, Y, FRAME.rename(columns={"c": "renamed"}))


def test_numpy_scalars_are_accepted_as_options(tmp_path, source, target):
    scalars = {"steps": np.int64(4), "seed": np.int32(1), "size": np.int64(32), "lr": np.float32(0.5)}
    summary = adapt(source, target, out=tmp_path, **FAST_OPTIONS | scalars).summary
    assert summary["steps"] == 4
    assert summary["seed"] == 1
    assert summary["settings"]["lr"] == 0.5


def test_obsolete_setting_is_rejected_by_adapt_and_the_estimator(tmp_path):
    with pytest.raises(UserError, match="Unknown anchor setting 'rectified'"):
        adapt((X, Y), X, out=tmp_path, rectified=True)
    with pytest.raises(UserError, match="Unknown anchor setting 'rectified'"):
        DomainAdapter(rectified=True).fit(X, Y, target=X)


def get_random_states():
    _, numpy_keys, numpy_position, *_ = np.random.get_state()
    return torch.get_rng_state().tolist(), numpy_keys.tolist(), numpy_position, random.getstate()


@pytest.mark.parametrize("options", [FAST_OPTIONS, FAST_OPTIONS | {"tune": "all"}, {"backbone": "digit-cnn"}])
def test_global_random_state_is_unchanged(options, report_figures, source, target, tmp_path):
    options = options | {"steps": 4}
    expected = get_random_states()
    adapt(source, target, out=tmp_path, **options)
    load(tmp_path).predict(target)
    DomainAdapter(**options).fit(source, target=target).predict(target)
    assert get_random_states() == expected


@pytest.mark.parametrize("tune", ["head", "all"])
def test_estimator_on_images_pickles_and_writes_files_only_in_save(tune, source, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UDA_NB_CACHE", str(tmp_path / "cache"))
    adapter = DomainAdapter(tune=tune, **FAST_OPTIONS).fit(source, target=target)
    adapter = pickle.loads(pickle.dumps(adapter))
    assert list(adapter.predict(target)) == list(np.repeat(CLASSES, 6))
    assert os.listdir() == []

    adapter.save("run")
    pd.testing.assert_frame_equal(load("run").predict(target), adapter.predict_table(target), atol=1e-4)


@pytest.mark.parametrize("target", [FRAME + 0.1, None])
def test_saved_estimator_loads_as_a_run_with_the_fitted_settings(target, tmp_path):
    adapter = DomainAdapter(steps=60, ood_margin=0.2).fit(FRAME, Y, target=target)
    adapter.set_params(steps=1)
    assert adapter.save(tmp_path).folder == tmp_path
    run = load(tmp_path)
    pd.testing.assert_frame_equal(run.predict(FRAME, top=2), adapter.predict_table(FRAME, top=2))
    assert run.evaluate((FRAME + 0.01, Y))["accuracy"] == pytest.approx(100 * adapter.score(FRAME + 0.01, Y))
    assert run.summary["settings"]["steps"] == 60


def test_unfitted_estimator_cannot_predict_or_be_saved(tmp_path):
    with pytest.raises(NotFittedError):
        DomainAdapter().predict(X)
    with pytest.raises(NotFittedError):
        DomainAdapter().save(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_estimator_supports_clone_and_grid_search():
    adapter = DomainAdapter("sda-tcl", steps=30, alpha=0.3)
    assert is_classifier(adapter)
    assert clone(adapter).get_params() == adapter.get_params()
    parameters = clone(adapter).set_params(beta=1, seed=2).get_params()
    assert parameters.items() >= {"alpha": 0.3, "beta": 1, "seed": 2}.items()

    search = GridSearchCV(DomainAdapter(steps=30), {"lr": [1e-9, 1e-2]}, cv=2).fit(X, Y, target=X[:50])
    assert search.best_params_ == {"lr": 1e-2}
    assert search.best_score_ == 1


@pytest.mark.parametrize("transformer", [StandardScaler(), RobustScaler(), PCA(11)])
def test_pipeline_transforms_target_and_shots_exactly_once(transformer):
    source = 100 * X + 1000
    target = source + 5
    shots = (target[:12], Y[:12])
    transform = clone(transformer).fit(source).transform
    adapter = DomainAdapter(steps=60).fit(transform(source), Y, transform(target), (transform(shots[0]), shots[1]))
    expected = adapter.predict_proba(transform(target + 1))

    steps = [("transform", transformer), ("adapt", DomainAdapter(steps=60))]
    pipelines = [clone(Pipeline(steps)).fit(source, Y, adapt__target=target, adapt__shots=shots)]
    with sklearn.config_context(enable_metadata_routing=True):
        for transform_input in (["target"], None):
            pipeline = clone(Pipeline(steps, transform_input=transform_input))
            pipelines.append(pipeline.fit(source, Y, target=target, shots=shots))
    for pipeline in pipelines:
        np.testing.assert_allclose(pipeline.predict_proba(target + 1), expected, atol=1e-3)


def make_nested_pipeline(inner_transform_input=None):
    """Return a pipeline that computes `exp(-x)` in two steps that do not commute."""
    inner_steps = [("exp", FunctionTransformer(np.exp)), ("adapt", DomainAdapter(steps=1, standardise=False))]
    inner = Pipeline(inner_steps, transform_input=inner_transform_input)
    return Pipeline([("negate", FunctionTransformer(np.negative)), ("skip", "passthrough"), ("inner", inner)])


def test_nested_pipelines_transform_the_target_in_order():
    recorder = TargetRecorder()
    make_nested_pipeline().fit(X, Y, inner__adapt__target=X + 1, inner__adapt__callbacks=[recorder])
    np.testing.assert_allclose(recorder.target, np.exp(-(X + 1)), rtol=1e-5)


def test_transform_input_on_only_the_inner_pipeline_is_an_error():
    with sklearn.config_context(enable_metadata_routing=True), pytest.raises(UserError, match="outer one"):
        make_nested_pipeline(inner_transform_input=["target"]).fit(X, Y, target=X)


def test_parallel_search_around_a_pipeline_transforms_the_target():
    pipeline = Pipeline([("reduce", PCA(11)), ("adapt", DomainAdapter(steps=1))])
    search = GridSearchCV(pipeline, {"adapt__seed": [0]}, cv=2, n_jobs=2, error_score="raise")
    with parallel_config("threading"):
        search.fit(X, Y, adapt__target=X[:50])
    assert search.best_estimator_["adapt"].model_.backbone.width == 11


def test_parallel_search_inside_a_pipeline_is_an_error():
    search = GridSearchCV(DomainAdapter(steps=1), {"seed": [0]}, cv=2, error_score="raise")
    pipeline = Pipeline([("reduce", PCA(11)), ("search", search)])
    pipeline.fit(X, Y, search__target=X[:50])
    with parallel_config("threading"), pytest.raises(UserError, match="n_jobs=1"):
        pipeline.set_params(search__n_jobs=2).fit(X, Y, search__target=X[:50])


def test_callback_sees_every_step_and_does_not_affect_training(tmp_path):
    class StepCounter(Callback):
        step_count = 0

        def after_step(self, trainer, losses):
            self.step_count += 1
            trainer.feed.features("target", embedded=True)
            torch.rand(3)

    counter = StepCounter()
    run = adapt((X, Y), X, out=tmp_path / "with", steps=10, callbacks=[counter])
    expected = adapt((X, Y), X, out=tmp_path / "without", steps=10).predict(X)
    assert counter.step_count == 10
    assert run.predict(X).equals(expected)


def test_top_level_names_are_listed_and_their_parameters_documented():
    assert {"adapt", "load", "DomainAdapter"} <= set(dir(uda_nb)) & set(uda_nb.__all__)
    for function in (adapt, load):
        for name, parameter in inspect.signature(function).parameters.items():
            assert parameter.annotation is not parameter.empty
            assert name in function.__doc__


def test_time_estimate_ignores_one_slow_step(monkeypatch, caplog, tmp_path):
    class FakeClock(Callback):
        seconds = 0.0

        def after_step(self, trainer, losses):
            self.seconds += 2 if trainer.feed.step == 3 else 0.5

    clock = FakeClock()
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    with caplog.at_level("INFO", "uda_nb"):
        adapt((X, Y), X, out=tmp_path / "run", method="source-only", steps=125, callbacks=[clock])
    assert re.findall(r"about (\d+) min", caplog.text) == ["1"]  # the third step alone would give 4
