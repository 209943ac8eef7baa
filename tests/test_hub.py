"""Loading from the Hugging Face cache first, against a loopback hub that records its requests."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from conftest import run_command
from huggingface_hub import constants

from uda_nb import UserError
from uda_nb.core.hardware import detect_hardware, use_seed
from uda_nb.models import loading, text_encoder
from uda_nb.models.backbones import BACKBONE_ALIASES
from uda_nb.models.loading import SIGLIP_FILENAME, compute_backbone_identity, load_backbone_files, make_backbone

OVERFLOWING_TIMEOUT = 1_500_000_000
REGISTRY_NAME = "resnet10t.c3_in1k"
HUB_NAME = "hf-hub:owner/vit"


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.repositories`, which maps a repository ID to its file names and contents."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository_id, _, filename = self.path.lstrip("/").partition("/resolve/main/")
        files = self.server.repositories.get(repository_id)
        content = (files or {}).get(filename, b"")
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "RepoNotFound" if files is None else "EntryNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def serialize_model(name, weight_offset=0):
    model = timm.create_model(name)
    next(model.parameters()).data += weight_offset
    config = {"architecture": name.partition(".")[0], "pretrained_cfg": model.pretrained_cfg}
    return {"config.json": json.dumps(config).encode(), "model.safetensors": safetensors.torch.save(model.state_dict())}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub with an empty cache, for this process and its children."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.requests = []
    server.repositories = {
        f"timm/{REGISTRY_NAME}": serialize_model(REGISTRY_NAME),
        "owner/vit": serialize_model("test_vit.r160_in1k"),
    }
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_ETAG_TIMEOUT": OVERFLOWING_TIMEOUT, "HF_HUB_OFFLINE": 0}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_second_adapt_makes_no_request(hub, run_cli, source, target, tmp_path):
    arguments = ["adapt", source, target, "--backbone", REGISTRY_NAME, "--size", 32, "--steps", 2, "--device", "cpu"]
    assert run_cli(*arguments, "--out", tmp_path / "first")[0] == 0
    assert any(path.endswith("model.safetensors") for path in hub.requests)
    hub.requests.clear()
    result = run_command(*arguments, "--out", tmp_path / "second")
    assert result.returncode == 0, result.stderr
    assert hub.requests == []


@pytest.mark.parametrize("name", [REGISTRY_NAME, HUB_NAME])
def test_cached_backbone_equals_the_download_and_makes_no_request(hub, name):
    with use_seed(0):
        downloaded = make_backbone(name, 32)
        first_sample = torch.rand(1)
    assert hub.requests
    hub.requests.clear()
    with use_seed(0):
        cached = make_backbone(name, 32)
        second_sample = torch.rand(1)
    assert hub.requests == []
    assert cached.compute_fingerprint() == downloaded.compute_fingerprint()
    assert first_sample == second_sample
    assert not constants.HF_HUB_OFFLINE and constants.HF_HUB_ETAG_TIMEOUT == OVERFLOWING_TIMEOUT


@pytest.mark.parametrize(("name", "repository_id"), [(REGISTRY_NAME, f"timm/{REGISTRY_NAME}"), (HUB_NAME, "owner/vit")])
def test_size_is_logged_once_before_the_download(hub, name, repository_id, monkeypatch):
    def record_message(message, *arguments):
        assert not list(Path(constants.HF_HUB_CACHE).rglob("model.safetensors"))
        messages.append(message % arguments)

    messages = []
    monkeypatch.setattr(loading.log, "warning", record_message)
    make_backbone(name, 32)
    make_backbone(name, 32)
    (message,) = messages
    megabytes = float(re.search(rf"'{name}' \(([\d.]+)MB\)", message)[1])
    assert megabytes == pytest.approx(len(hub.repositories[repository_id]["model.safetensors"]) / 1e6, rel=0.01)


def test_fetched_alias_loads_offline_under_its_timm_name(hub, run_cli, monkeypatch):
    monkeypatch.setitem(BACKBONE_ALIASES, "dinov2-small", REGISTRY_NAME)
    assert run_cli("fetch", "dinov2-small") == (0, "dinov2-small is ready.\n")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert make_backbone("dinov2-small", 32).name == REGISTRY_NAME


def test_identity_of_a_hub_model_depends_on_its_weights(hub):
    hub.repositories["owner/copy"] = hub.repositories["owner/vit"]
    hub.repositories["owner/retrained"] = serialize_model("test_vit.r160_in1k", weight_offset=1)
    rng_state = torch.get_rng_state()
    identity = compute_backbone_identity(HUB_NAME)
    assert compute_backbone_identity("hf-hub:owner/copy") == identity
    assert compute_backbone_identity("hf-hub:owner/retrained") != identity
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_identity_of_a_registered_name_makes_no_request(hub):
    assert compute_backbone_identity("resnet10t") == REGISTRY_NAME
    for name in (REGISTRY_NAME, "siglip", "dinov2-small", "alexnet", "digit-cnn"):
        assert compute_backbone_identity(name) is None
    assert hub.requests == []


def test_cached_text_encoder_and_tokenizer_make_no_request(hub, monkeypatch):
    for name, value in {"VOCABULARY_SIZE": 2, "TEXT_DIM": 24, "TEXT_BLOCK_COUNT": 1}.items():
        monkeypatch.setattr(text_encoder, name, value)
    weights = {f"text.{key}": torch.rand_like(value) for key, value in text_encoder.TextEncoder().state_dict().items()}
    word_model = {"type": "WordLevel", "vocab": {"mug": 0, "<unk>": 1}, "unk_token": "<unk>"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": word_model}
    files = {SIGLIP_FILENAME: safetensors.torch.save(weights), "tokenizer.json": json.dumps(tokenizer).encode()}
    hub.repositories[text_encoder.SIGLIP_WEIGHTS] = files
    downloaded = text_encoder._compute_name_embeddings(["mug"], detect_hardware("cpu"))
    assert {os.path.basename(path) for path in hub.requests} >= files.keys()
    hub.requests.clear()
    assert (text_encoder._compute_name_embeddings(["mug"], detect_hardware("cpu")) == downloaded).all()
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("hf-hub:owner/absent", 32, "no such repository"),
        ("hf-hub:owner/other", 32, "does not name a timm model"),
        ("hf-hub:owner/truncated", 32, "are corrupt"),
        (HUB_NAME, 8, "cannot be used on 8 px"),
        ("mobilenetv2_035", 32, "no pretrained weights"),
        ("hub:owner/vit", 32, "prefix must be"),
    ],
)
def test_failure_is_reported_by_its_cause(hub, name, size, expected):
    files = hub.repositories["owner/vit"]
    hub.repositories["owner/other"] = {"config.json": b'{"model_type": "bert"}'}
    hub.repositories["owner/truncated"] = {**files, "model.safetensors": files["model.safetensors"][:-9]}
    with pytest.raises(UserError, match=expected):
        make_backbone(name, size)


def test_unreachable_hub_is_reported_as_a_network_failure(hub, monkeypatch):
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's backoff between retries
    with pytest.raises(UserError, match="needs the network"):
        make_backbone(HUB_NAME, 32)


def test_offline_mode_is_respected(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="needs the network.*offline mode"):
        make_backbone(REGISTRY_NAME, 32)
    assert hub.requests == []


def test_file_system_error_is_not_reported_as_a_network_failure(tmp_path):
    with pytest.raises(UserError, match=r"'resnet18': \[Errno"):
        load_backbone_files("resnet18", tmp_path.read_bytes)
