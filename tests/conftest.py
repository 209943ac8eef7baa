import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from uda_nb import adapt
from uda_nb.core.files import get_data_root
from uda_nb.pipeline import outputs

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

CLASSES = ["007", "NA", "café noir"]
FAST_OPTIONS = {"backbone": "test_resnet.r160_in1k", "size": 32, "steps": 40, "device": "cpu"}
FAST_FLAGS = [word for name, value in FAST_OPTIONS.items() for word in (f"--{name}", str(value))]
COMMAND = [sys.executable, str(Path(__file__).with_name("offline.py"))]


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    from offline import use_random_weights

    os.environ["UDA_NB_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    use_random_weights()
    skip_report_figures()


RENDER_FIGURES = outputs.render_figures


def skip_report_figures():
    """Leave the figures out of this process's reports: they take half of the time of a small `adapt`."""
    outputs.render_figures = lambda *_: {"feature_figure_uri": "data:,", "loss_figure_uri": "data:,"}


@pytest.fixture
def report_figures(monkeypatch):
    """Render the figures of the reports that this test writes."""
    monkeypatch.setattr(outputs, "render_figures", RENDER_FIGURES)


def make_image(label, number, dim=False):
    """Noise around the color of a class."""
    color = np.roll([170, 70, 70], label) - 25 * dim
    noise = np.random.default_rng([label, number, dim]).integers(-40, 40, (40, 48, 3))
    return Image.fromarray((color + noise).astype(np.uint8))


def write_class_directories(root, count=6, dim=False, classes=CLASSES):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(count):
            make_image(label, number, dim).save(root / name / f"photo {number}.png")
    return root


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("target"), dim=True)


@pytest.fixture(scope="session")
def finished_run(isolated_environment, source, target, tmp_path_factory):
    return adapt(source, target, out=tmp_path_factory.mktemp("run"), **FAST_OPTIONS)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command line in this process. Returns its exit status and all that it printed."""
    from uda_nb.app.cli import main

    log = logging.getLogger("uda_nb")
    for name in ("handlers", "propagate"):  # main() changes them
        monkeypatch.setattr(log, name, getattr(log, name))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["uda-nb", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        status, printed = ended.value.code, capsys.readouterr().out
        return (1, printed + status) if isinstance(status, str) else (status or 0, printed)

    return run


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def require_data(*directories):
    """Skip a test of real data where the data root lacks it, except in CI, where that must fail."""
    missing = [directory for directory in directories if not (get_data_root() / directory).exists()]
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=f"the data root lacks {missing}")
