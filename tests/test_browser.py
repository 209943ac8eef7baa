"""The report and the annotation widget in Chromium: as a file, on a phone, and in JupyterLab."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import uuid

import pytest
from conftest import FAST_OPTIONS, write_class_directories
from playwright.sync_api import expect, sync_playwright

from uda_nb import adapt, load
from uda_nb.annotation.annotations import AnnotationStore, import_annotations

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PAGE_TIMEOUT_MS = 60_000
IMAGES_PER_CLASS = 40  # so that some images are in neither the audit sample nor the queries
PHONE_OPTIONS = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}

# Names that would become markup or a formula if they were not escaped.
CLASS_NAMES = ["<!--<script>", "<img src=x onerror=alert(1)>", '=1+1, "café"']
FILE_NAME_PREFIX = "<b onclick='x'>&amp;, "
EXPECTED_LABELS = {"1": 1, "2": 2, "3": 3, "4": 1}  # after label_four_images

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH and not os.environ.get("CI"), reason="needs Chromium")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory that holds the run `my run`, which the tests copy."""
    directory = tmp_path_factory.mktemp("project")
    source = write_class_directories(directory / "source", classes=CLASS_NAMES)
    target = write_class_directories(directory / "target", IMAGES_PER_CLASS, dim=True)
    for index, path in enumerate(sorted(target.rglob("*.png"))):
        path.rename(path.with_name(f"{FILE_NAME_PREFIX}photo {index:03}.png"))
    adapt(source, target, out=directory / "my run", **FAST_OPTIONS)
    return directory


@pytest.fixture
def store(project):
    """The annotations of a copy of the run, in a new subdirectory of `project`."""
    return AnnotationStore(shutil.copytree(project / "my run", project / uuid.uuid4().hex / "my run"))


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PAGE_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, request):
    """A page with empty storage, which fails the test if a script opens an alert. The parameter holds its options."""
    dialog_messages = []

    def dismiss_dialog(dialog):
        dialog_messages.append(dialog.message)
        dialog.dismiss()

    with browser.new_context(**getattr(request, "param", {})) as context:
        context.set_default_timeout(PAGE_TIMEOUT_MS)
        context.on("dialog", dismiss_dialog)
        yield context.new_page()
    assert not dialog_messages


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def label_four_images(page):
    """Enter `EXPECTED_LABELS` by mouse and keyboard, including a corrected label and a cleared one."""
    widget = page.locator(".annotator")
    widget.get_by_role("button", name=CLASS_NAMES[1]).click()
    press_keys(page, *"CAFE", "Enter")  # the search ignores case and accents
    press_keys(page, *"no c", "Enter")  # the OOD label
    press_keys(page, "<", "Enter")
    press_keys(page, "ArrowLeft", "<", "ArrowDown", "Enter")  # replaces the previous label with the second match
    press_keys(page, "<", "Enter", "ArrowLeft")
    expect(widget).to_contain_text("5 labelled")
    widget.get_by_role("button", name="Clear").click()
    expect(widget).to_contain_text("4 labelled")
    expect(widget).to_contain_text(FILE_NAME_PREFIX + "photo")
    assert widget.locator("img").count() == 1
    assert widget.locator("img").evaluate("image => image.naturalWidth") > 0


def write_notebook(path, code):
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "outputs": [], "execution_count": None, "source": code}
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    path.write_text(json.dumps({"cells": [cell], "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}))


@pytest.fixture(scope="module")
def jupyter_url(project):
    """Serve `project` on a free local port with the token `test`, and yield the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        f"--port={port}",
        "--ip=127.0.0.1",
        "--IdentityProvider.token=test",
        "--no-browser",
        "--allow-root",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    environment = dict(os.environ)
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        environment[name] = str(project / name)
    command = [sys.executable, "-m", "jupyterlab", *flags]
    log_path = project / "jupyter.log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, cwd=project, env=environment, stderr=log_file) as server,
    ):
        try:
            while "is running at" not in log_path.read_text():
                assert server.poll() is None, "JupyterLab exited during startup"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def open_in_jupyterlab(page, jupyter_url, store, file_name):
    """Open `file_name`, relative to the parent of the run directory, in a workspace of its own."""
    name = store.directory.parent.name
    page.goto(f"{jupyter_url}/lab/workspaces/{name}/tree/{name}/{file_name}?token=test")


def run_first_cell(page):
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-CodeCell .cm-content").first.click()
    page.keyboard.press("Control+Enter")


def open_report(page, store):
    page.goto((store.directory / "report.html").as_uri())


def click_class(parent, class_index):
    parent.locator(".annotator:visible .class-list").last.get_by_role("button", name=CLASS_NAMES[class_index]).click()


def download_labels(page, store):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    path = store.directory.parent / download.value.suggested_filename
    download.value.save_as(path)
    return path


def get_labels_by_number(store):
    return {store.index.rows[key].number: label for key, label in store.read_labels().items()}


def correct_unlisted_image(parent, store):
    """Find, enlarge and relabel an image that the run does not ask about. Return its key and its new label."""
    key, row = next(iter(store.index.select_rows("unlabelled").items()))
    label = (row.adapted_prediction + 1) % len(CLASS_NAMES)
    parent.locator("#class-counts button").nth(row.adapted_prediction).click()
    parent.get_by_label("File name").fill(row.path[-len("000.png") :])
    parent.locator("#gallery button").click()
    assert (
        parent.locator("dialog img").bounding_box()["height"]
        > 2 * parent.locator("#gallery img").bounding_box()["height"]
    )
    click_class(parent, label)
    parent.get_by_role("button", name="Close").click()
    expect(parent.locator("#gallery button")).to_contain_text(f"Your label: {CLASS_NAMES[label]}")
    return key, label


def test_report_downloads_labels_that_its_command_accepts(store, page, run_cli, monkeypatch):
    open_report(page, store)
    label_four_images(page)
    page.reload()  # the labels must come back from localStorage
    labels_path = download_labels(page, store)
    assert labels_path.name.startswith("labels-my_run-")
    assert "\"'=1+1" in labels_path.read_text()
    monkeypatch.chdir(store.directory.parent)
    command = page.locator("pre", has_text="uda-nb refine").inner_text()
    assert run_cli(*shlex.split(command.replace("~/Downloads/", ""))[1:])[0] == 0
    assert get_labels_by_number(store) == EXPECTED_LABELS

    page.goto((store.directory.parent / "my run_refined/report.html").as_uri())
    page.get_by_label("Images to show").select_option("Your labels")
    expect(page.locator("#gallery .labelled")).to_have_count(len(EXPECTED_LABELS))


def test_two_tabs_keep_each_others_labels(store, page):
    other_page = page.context.new_page()
    open_report(page, store)
    open_report(other_page, store)
    click_class(page, 1)
    other_page.get_by_role("button", name="Skip").click()
    click_class(other_page, 2)
    expect(page.locator(".annotator")).to_contain_text("2 labelled")
    import_annotations(store, download_labels(page, store))
    assert get_labels_by_number(store) == {"1": 1, "2": 2}


def test_double_click_labels_one_image(store, page):
    open_report(page, store)
    page.locator(".class-list").get_by_role("button", name=CLASS_NAMES[1]).dblclick()
    expect(page.locator(".annotator")).to_contain_text("1 labelled")
    expect(page.locator(".annotator")).to_contain_text("No. 2:")


def test_report_shows_the_runs_labels_and_does_not_revert_them(store, page):
    open_report(page, store)
    click_class(page, 0)
    store.save_labels({store.index.keys_by_number["1"]: 1, store.index.keys_by_number["2"]: 2})
    page.reload()
    expect(page.locator(".annotator")).to_contain_text("2 labelled")
    click_class(page, 0)
    import_annotations(store, download_labels(page, store))
    assert get_labels_by_number(store) == {"1": 1, "2": 2, "3": 0}


def test_review_hides_predictions_of_the_audit_sample_until_asked(store, page):
    open_report(page, store)
    page.get_by_label("File name").fill(store.index.rows[store.index.keys_by_number["1"]].path[-len("000.png") :])
    expect(page.locator("#gallery span")).to_have_text("audit sample")
    page.get_by_label("Show predictions").check()
    expect(page.locator("#gallery span")).not_to_have_text("audit sample")


@pytest.mark.parametrize("page", [{}, PHONE_OPTIONS], ids=["desktop", "phone"], indirect=True)
def test_any_image_can_be_corrected(store, page):
    open_report(page, store)
    for element in (
        page.get_by_role("heading", name="my run"),
        page.locator("#class-counts"),
        page.locator("pre").first,
    ):
        expect(element).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    key, label = correct_unlisted_image(page, store)
    refined_run = load(store.directory).refine(store.directory.parent / "next", download_labels(page, store))
    assert refined_run.model().shots == {key: label}


def test_jupyterlab_widget_confirms_only_saved_labels(store, page, jupyter_url):
    write_notebook(store.directory.parent / "label.ipynb", "import uda_nb; uda_nb.load('my run').label()")
    open_in_jupyterlab(page, jupyter_url, store, "label.ipynb")
    run_first_cell(page)
    label_four_images(page)
    assert get_labels_by_number(store) == EXPECTED_LABELS

    widget = page.locator(".annotator")
    audit_path = store.directory / "spot_check.csv"
    audit_content = audit_path.read_bytes()
    audit_path.write_text("a file that makes saving fail")
    click_class(page, 0)
    expect(widget).to_contain_text("1 not saved yet")
    expect(widget).to_contain_text("4 labelled")
    audit_path.write_bytes(audit_content)
    store.save_labels({store.index.keys_by_number["9"]: 1})  # as another widget would
    expect(widget).to_contain_text("6 labelled")

    page.get_by_role("button", name="Restart the kernel", exact=True).click()
    with page.expect_response("**/restart*"):
        page.locator(".jp-Dialog .jp-mod-accept").click()
    click_class(page, 2)
    expect(widget).to_contain_text("1 not saved yet")
    expect(widget).to_contain_text("6 labelled")
    run_first_cell(page)
    expect(widget).to_contain_text("7 labelled")
    assert get_labels_by_number(store) == EXPECTED_LABELS | {"5": 0, "6": 2, "9": 1}


def test_report_works_in_a_notebook_cell(store, page, jupyter_url):
    write_notebook(store.directory.parent / "report.ipynb", "import uda_nb; uda_nb.load('my run')")
    open_in_jupyterlab(page, jupyter_url, store, "report.ipynb")
    run_first_cell(page)
    frame = page.frame_locator(".jp-OutputArea iframe")
    frame.get_by_role("button", name="label the audit sample").click()
    click_class(frame, 1)
    with page.expect_download() as download:
        frame.get_by_role("button", name="Download").click()
    import_annotations(store, download.value.path())
    assert get_labels_by_number(store) == {"1": 1}


def test_report_offers_text_to_copy_in_jupyterlabs_html_viewer(store, page, jupyter_url):
    page.context.grant_permissions(["clipboard-read"], origin=jupyter_url)
    open_in_jupyterlab(page, jupyter_url, store, "my run/report.html")
    frame = page.frame_locator(".jp-HTMLViewer iframe")
    expect(frame.locator("noscript p")).to_contain_text("Trust HTML")
    page.get_by_text("Trust HTML").click()
    expect(frame.locator(".annotator")).to_be_visible()
    key, label = correct_unlisted_image(frame, store)
    frame.get_by_role("button", name="Copy the text").click()
    labels_path = store.directory.parent / "untitled.txt"
    labels_path.write_text(page.evaluate("navigator.clipboard.readText()"))
    import_annotations(store, labels_path)
    assert store.read_labels() == {key: label}
