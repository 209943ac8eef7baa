"""The forecasts of training and of feature extraction, on a fake clock."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest

from uda_nb.data.images import Preprocessing
from uda_nb.data.inputs import load_samples
from uda_nb.models import backends
from uda_nb.training import trainer as trainer_module
from uda_nb.training.settings import Training


class FakeClock:
    seconds = 0.0

    def monotonic(self):
        return self.seconds


@pytest.fixture
def clock(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "uda_nb")
    fake_clock = FakeClock()
    for module in (backends, trainer_module):
        monkeypatch.setattr(module, "time", fake_clock)
    return fake_clock


def simulate_training(clock, steps):
    """Call a `ProgressCallback` after each of `steps`, which are pairs (seconds, forwarded image count)."""
    settings = Training(steps=len(steps), source_batch=64, target_batch=64)
    method = SimpleNamespace(forwarded_image_count=0, target_views=("weak",))
    trainer = SimpleNamespace(settings=settings, method=method, feed=SimpleNamespace(step=0))
    callback = trainer_module.ProgressCallback()
    callback.before_fit(trainer)
    for seconds, image_count in steps:
        clock.seconds += seconds
        method.forwarded_image_count += image_count
        trainer.feed.step += 1
        callback.after_step(trainer, {})


def test_forecast_is_not_logged_for_one_slow_step_among_fast_steps(clock, caplog):
    simulate_training(clock, [(0.003, 64)] * 125 + [(220, 128)] + [(0.004, 128)] * 374)
    assert caplog.messages == []


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([(0.6, 128)] * 1000, id="constant"),
        pytest.param([(0.6, 128)] * 4 + [(20, 128)] + [(0.6, 128)] * 995, id="one slow step"),
        pytest.param([(0.3, 64)] * 50 + [(0.6, 128)] * 950, id="warm-up"),
        pytest.param([(0.6, 0)] * 1000, id="uncounted images"),
    ],
)
def test_forecast_matches_the_remaining_time(steps, clock, caplog):
    simulate_training(clock, steps)
    (message,) = caplog.messages
    assert message.endswith("about 10 min.")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_extraction_logs_progress_unless_it_shows_a_bar(is_terminal, clock, caplog, monkeypatch):
    def compute_features(images):
        clock.seconds += 30
        return images.mean(axis=(1, 2), dtype="float32")

    monkeypatch.setattr(backends, "should_hide_progress", lambda: not is_terminal)
    backend = backends.InferenceBackend(f"clock {is_terminal}", Preprocessing(8, 8), 3, 2, compute_features)
    images = load_samples([np.full((8, 8, 3), value, np.uint8) for value in range(10)])
    backend.extract(images, on_disk=False)
    backend.extract(images, on_disk=False)  # all cached, so nothing more is logged
    expected = ["features: 2 of 10 images, about 2.0 min to go.", "features: 6 of 10 images, about 1.0 min to go."]
    assert caplog.messages == ([] if is_terminal else expected)
