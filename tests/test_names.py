"""Class names: their effect on training, their tokenization, and a run with the real SigLIP."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import FAST_OPTIONS, require_data
from hypothesis import given
from hypothesis import strategies as st

from uda_nb import UserError, adapt, load
from uda_nb.core.hardware import detect_hardware
from uda_nb.data.benchmarks import load_task
from uda_nb.data.tasks import build_task
from uda_nb.methods.recipes import Options
from uda_nb.models import text_encoder
from uda_nb.models.backbones import IdentityBackbone
from uda_nb.models.tuning import TUNING_STRATEGIES
from uda_nb.pipeline.fit import create_tuning_strategy, fit, resolve_task_config
from uda_nb.training.trainer import Callback


def test_correct_names_overcome_a_spurious_feature_and_wrong_names_change_nothing():
    """Columns 0 to 3 encode the class weakly. Columns 4 to 7 encode it strongly, and wrongly in the target."""
    labels = np.arange(400) % 4
    source_noise, target_noise = 0.1 * np.random.default_rng(0).normal(size=(2, 400, 8))
    one_hot = np.eye(4)
    source = np.hstack([one_hot[labels], 2 * one_hot[labels]]) + source_noise
    target = np.hstack([one_hot[labels], 2 * one_hot[(labels + 1) % 4]]) + target_noise
    task = build_task((source, labels), target)
    options = Options(settings={"standardise": False})
    config = resolve_task_config(task, options)
    tuning = create_tuning_strategy(config, options, task)
    data = task.read_inputs(tuning.read).build_training_data()

    def predict_target(name_embeddings):
        model = fit(replace(data, read_names=lambda: name_embeddings), tuning, config)
        return model.compute_probabilities(data.target).argmax(1).numpy()

    correct_embeddings = 100 * torch.eye(4, 8)
    predictions_without_names = predict_target(None)
    assert (predictions_without_names == labels).mean() < 0.3
    assert (predict_target(correct_embeddings) == labels).mean() > 0.9
    assert np.array_equal(predict_target(correct_embeddings.flip(0)), predictions_without_names)


def test_names_require_siglip(source, target, tmp_path):
    with pytest.raises(UserError, match="siglip"):
        adapt(source, target, out=tmp_path, names={"NA": "a mug"}, **FAST_OPTIONS)


def test_backbone_without_a_text_encoder_gives_no_name_embeddings():
    tuning = TUNING_STRATEGIES["head"](IdentityBackbone(2), detect_hardware("cpu"))
    assert tuning.encode_class_names(["mug"]) is None


@given(st.text())
def test_canonicalize_name_is_idempotent(name):
    canonical_name = text_encoder.canonicalize_name(name)
    assert text_encoder.canonicalize_name(canonical_name) == canonical_name


@pytest.mark.parametrize(("word_count", "expected_count"), [(0, 0), (3, 3), (63, 63), (64, 63), (200, 63)])
def test_prompt_is_truncated_and_padded_with_eos(word_count, expected_count, tmp_path, monkeypatch):
    sequence = {"Sequence": {"id": "A", "type_id": 0}}
    eos = {"SpecialToken": {"id": "</s>", "type_id": 0}}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"<unk>": 0, "</s>": 1, "mug": 2}, "unk_token": "<unk>"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [sequence, eos],
            "pair": [sequence, eos, {"Sequence": {"id": "B", "type_id": 0}}, eos],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    monkeypatch.setattr(text_encoder, "hf_hub_download", lambda repository_id, filename: str(tmp_path / filename))
    token_ids = text_encoder._tokenize_prompt(text_encoder._load_tokenizer(), "mug " * word_count)
    assert token_ids == [2] * expected_count + [1] * (64 - expected_count)


@require_data("office31")
@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads SigLIP; set CI=true to run it")
def test_siglip_uses_descriptions_and_its_run_loads_without_the_tokenizer(tmp_path, monkeypatch):
    task = load_task("office31", "amazon", "webcam")
    codes = {"bike": "SKU-1", "mug": "SKU-2", "stapler": "SKU-3"}

    def select_samples(domain):
        samples = []
        for class_name, code in codes.items():
            paths = [path for path in domain.items if path.parent.name == class_name]
            samples.extend((path, code) for path in paths[:4])
        return samples

    names_path = tmp_path / "names.csv"
    names_path.write_text("label,description\n" + "".join(f"{code},{name}\n" for name, code in codes.items()))
    zero_shot_predictions = []

    class ZeroShotRecorder(Callback):
        def after_fit(self, trainer):
            logits = torch.from_numpy(trainer.problem.target) @ trainer.problem.read_names().T
            zero_shot_predictions.append(logits.argmax(1).tolist())

    source = select_samples(task.source)
    target = select_samples(task.target)
    run = adapt(
        source, target, out=tmp_path / "run", backbone="siglip", names=names_path, callbacks=[ZeroShotRecorder()]
    )
    assert zero_shot_predictions == [[0] * 4 + [1] * 4 + [2] * 4]
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    for precision in (None, "float32"):
        assert load(run.folder, precision=precision).evaluate(target)["accuracy"] == 100
