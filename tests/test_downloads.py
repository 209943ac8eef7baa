"""Downloads, against a loopback server that imitates each host and each failure."""

import bz2
import hashlib
import io
import json
import re
import socket
import sys
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import product

import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import FAST_OPTIONS
from PIL import Image
from torchvision import datasets

from uda_nb import UserError
from uda_nb.data import benchmarks
from uda_nb.data.benchmarks import BENCHMARKS, add_validation_split, get_domain_directory, load_task
from uda_nb.data.digits import load_digit_split
from uda_nb.data.downloads import HUB_PREFIX, download_from_mirrors
from uda_nb.data.inputs import load_samples


def make_tar(*names, link=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in names:
            entry = tarfile.TarInfo(name)
            entry.type = tarfile.SYMTYPE if link else tarfile.REGTYPE
            entry.linkname = link
            archive.addfile(entry, io.BytesIO())
    return buffer.getvalue()


def make_zip(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return buffer.getvalue()


COMMIT = "0" * 40


def make_hub_files(repository, domains, file_name="{:05}.jpg", classes=("train", "mug")):
    """The Hub's responses for a Parquet copy with a shard for each domain. The classes are not in sorted order."""
    jpeg = io.BytesIO()
    Image.new("RGB", (8, 8)).save(jpeg, "JPEG")
    features = {"domain": {"dtype": "string"}, "label": {"names": classes}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    shards = {}
    for index, domain in enumerate(domains):
        rows = [
            {"image": {"bytes": jpeg.getvalue(), "path": file_name.format(i) or None}, "domain": domain, "label": label}
            for label, i in product(range(len(classes)), (1, 2))
        ]
        buffer = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), buffer)
        shards[f"data/train-{index}.parquet"] = buffer.getvalue()
    info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in shards]}
    tree = [{"type": "file", "path": name, "size": len(body), "oid": COMMIT} for name, body in shards.items()]
    return {
        f"{repository}/revision/main": json.dumps(info).encode(),
        f"{repository}/tree/{COMMIT}": json.dumps(tree).encode(),
        **{f"{repository}/resolve/{COMMIT}/{name}": body for name, body in shards.items()},
    }


FILES = {
    "/truncated?id=1&resourcekey=2": make_tar("a.jpg"),
    "/truncated.tar.gz": make_tar("a.jpg"),
    "/escape.tar.gz": make_tar("../../escaped.jpg"),
    "/link.tar.gz": make_tar("link", link="../../.."),
    "/escape.zip": make_zip("../../escaped.jpg"),
    "/page.zip": b"<html>Sign in</html>",
}


class Handler(BaseHTTPRequestHandler):
    archives = {}

    def do_HEAD(self):
        path = self.path.removesuffix("?recursive=true&expand=false")
        content = next((body for end, body in (FILES | self.archives).items() if path.endswith(end)), None)
        if content is None:
            self.send_error(404)
            return b""
        self.send_response(200)
        missing_bytes = 100 if "truncated" in self.path else 0
        self.send_header("Content-Length", str(len(content) + missing_bytes))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture(autouse=True)
def allow_only_loopback(monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"Unexpected request to {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


@pytest.fixture(scope="module")
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("missing.zip", "404"),
        ("missing?id=1&resourcekey=2", "404"),
        ("truncated.tar.gz", "IncompleteRead"),
        ("truncated?id=1&resourcekey=2", "IncompleteRead"),
        ("escape.tar.gz", "outside"),
        ("link.tar.gz", "outside"),
        ("escape.zip", "outside"),
        ("page.zip", "not a zip"),
    ],
)
def test_failed_download_names_page_and_directory_and_leaves_no_files(name, reason, server, tmp_path):
    with pytest.raises(UserError, match=f"{reason}.*the page.*unpack it into {tmp_path}"):
        download_from_mirrors([f"{server}/{name}"], tmp_path / "root/set", "the page", lambda content: None)
    assert [path for path in tmp_path.rglob("*") if path.suffix != ".lock"] == [tmp_path / "root"]


def make_image_paths(pattern, *domains, classes=("mug", "train")):
    return [f"{pattern.format(domain)}/{name}/{i:05}.jpg" for domain in domains for name in classes for i in (1, 2)]


OFFICE = ("amazon", "webcam", "dslr")
OFFICE_URL_SUFFIX = "id=0B4IapRTv9pJ1WGZVd1VDMmhwdlE&resourcekey=0-gNMHVtZfRAyO_t2_WrOunA"
OFFICE_HOME = ("Art", "Clipart", "Product", "Real World")
OFFICE_HOME_URL_SUFFIX = "id=0B81rNlvomiwed0V1YUxQdC1uOTg&resourcekey=0-2SNWq0CDAuWOBRRBL7ZZsw"
PACS = ("photo", "art_painting", "cartoon", "sketch")
# For each mirror of each data set, in order: its archives, by the suffix of their URLs.
MIRRORS = {
    "office31": [{OFFICE_URL_SUFFIX: make_tar(*make_image_paths("{}/images", *OFFICE))}],
    "office-home": [
        {OFFICE_HOME_URL_SUFFIX: make_zip(*make_image_paths("OfficeHomeDataset_10072016/{}", *OFFICE_HOME))},
        make_hub_files("flwrlabs/office-home", OFFICE_HOME),
    ],
    "domainnet": [
        {
            f"multi-source/{name}.zip": make_zip(*make_image_paths("{}", name.split("/")[-1]))
            for name in ("real", "sketch", "groundtruth/clipart", "groundtruth/painting")
        }
    ],
    "visda": [{f"clf/{name}.tar": make_tar(*make_image_paths("{}", name)) for name in ("train", "validation")}],
    "pacs": [make_hub_files("flwrlabs/pacs", PACS, file_name="")],
}


@pytest.fixture
def serve_dataset(server, tmp_path, monkeypatch):
    """A function that redirects a data set to the loopback server, reduces its counts, and serves archives."""
    monkeypatch.setenv("UDA_NB_DATA", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server)
    template = server + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def serve(dataset, archives):
        spec = BENCHMARKS[dataset]
        local_urls = [re.sub("^https?://[^/]+", server, url) for url in spec.mirrors]
        monkeypatch.setitem(
            BENCHMARKS,
            dataset,
            replace(spec, mirrors=local_urls, class_count=2, image_counts=dict.fromkeys(spec.image_counts, 4)),
        )
        monkeypatch.setattr(Handler, "archives", archives)
        return spec

    return serve


@pytest.mark.parametrize(
    ("dataset", "mirror_index"), [(name, i) for name in MIRRORS for i in range(len(MIRRORS[name]))]
)
def test_each_mirror_is_used_when_earlier_mirrors_fail(dataset, mirror_index, serve_dataset):
    spec = serve_dataset(dataset, MIRRORS[dataset][mirror_index])
    assert len(spec.mirrors) == len(MIRRORS[dataset])
    for domain in reversed(spec.domains):  # VisDA's class "train" arrives before its domain "train"
        samples = load_samples(get_domain_directory(dataset, domain), labelled=True)
        assert samples.labels == ["mug", "mug", "train", "train"]


@pytest.mark.parametrize(
    "paths",
    [
        make_image_paths("{}", *OFFICE)[1:],
        make_image_paths("{}", *OFFICE[:2]),
        make_image_paths("{}", *OFFICE, classes=["mug"]) * 2,
    ],
)
def test_incomplete_archive_is_rejected(paths, serve_dataset, tmp_path):
    serve_dataset("office31", {OFFICE_URL_SUFFIX: make_zip(*dict.fromkeys(paths))})
    with pytest.raises(UserError, match="should have 4 in 2"):
        get_domain_directory("office31", "amazon")
    assert not list(tmp_path.rglob("*.jpg"))
    Handler.archives |= MIRRORS["office31"][0]
    assert (get_domain_directory("office31", "amazon") / "images/mug/00001.jpg").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"file_name": ""}, "lacks the original file names"),
        ({"file_name": "image_{}.jpg"}, "lacks the original file names"),
        ({"classes": ["mug"]}, "should have 4 in 2"),
        ({"classes": ["mug", "../../../escaped"]}, "outside"),
    ],
)
def test_unusable_hub_copy_is_rejected(options, reason, serve_dataset, tmp_path):
    serve_dataset("office-home", make_hub_files("flwrlabs/office-home", OFFICE_HOME, **options))
    expected = f"404.* or {HUB_PREFIX}.*{reason}.*officeHomeDataset.html and unpack it into .*office-home"
    with pytest.raises(UserError, match=expected):
        get_domain_directory("office-home", "art")
    assert [path for path in tmp_path.rglob("*") if path.suffix != ".lock"] == [tmp_path / "office-home"]


def test_hub_class_indices_map_to_their_names(serve_dataset):
    serve_dataset("pacs", make_hub_files("flwrlabs/pacs", PACS, file_name=""))
    names = {path.name for path in (get_domain_directory("pacs", "photo") / "train").iterdir()}
    assert names == {"row_0_0.jpeg", "row_0_1.jpeg"}


@pytest.mark.parametrize(
    ("dataset", "module"), [("office31", "pooch"), ("visda", "pooch"), ("pacs", "pyarrow.parquet")]
)
def test_missing_data_extra_gives_install_command(dataset, module, serve_dataset, monkeypatch):
    spec = serve_dataset(dataset, MIRRORS[dataset][0])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r'^This needs \w+\. .*pip install "\.\[data\]"$'):
        get_domain_directory(dataset, spec.domains[0])


def test_fetch_downloads_everything_for_offline_use(serve_dataset, server, run_cli, monkeypatch):
    archives = dict(MIRRORS["office31"][0])
    for domain, shots in product(OFFICE, (1, 3)):
        archives[f"_{domain}_{shots}.txt"] = f"{domain}/images/mug/00001.jpg 7\n".encode()
    serve_dataset("office31", archives)
    monkeypatch.setattr(benchmarks, "LISTS_URL", server)
    backbone = FAST_OPTIONS["backbone"]
    assert run_cli("fetch", "office31", backbone) == (0, f"office31 is ready.\n{backbone} is ready.\n")

    archives.clear()
    for domain, shots in product(OFFICE[1:], (1, 3)):
        task = load_task("office31", "amazon", domain, shots)
        assert add_validation_split(task, "office31", domain, shots, 0).validation
    assert "The data sets are: digits" in run_cli("fetch", "ofice31")[1]
    with pytest.raises(UserError, match="no 'photo' directory"):
        get_domain_directory("pacs_small", "photo")


def test_usps_download_is_atomic(server, tmp_path, monkeypatch):
    digit = bz2.compress(b"8 " + b" ".join(b"%d:0.5" % index for index in range(1, 257)))
    split_list = {
        name: [f"{server}/{name}.bz2", f"{name}.bz2", hashlib.md5(digit).hexdigest()] for name in ("train", "test")
    }
    monkeypatch.setattr(datasets.USPS, "split_list", split_list)
    monkeypatch.setenv("UDA_NB_DATA", str(tmp_path))
    monkeypatch.setitem(FILES, "/train.bz2", digit)
    monkeypatch.setitem(FILES, "/test.bz2", digit[:20])
    with pytest.raises(UserError, match="Cannot download or read USPS"):
        load_digit_split("usps")
    monkeypatch.setitem(FILES, "/test.bz2", digit)
    assert load_digit_split("usps").labels == load_digit_split("usps", train=False).labels == ["7"]
