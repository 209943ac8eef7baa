"""`predict --sort-into`."""

import shutil
import stat

from conftest import FAST_OPTIONS, write_class_directories

from uda_nb import adapt
from uda_nb.app.sorting import MARKER_DIRECTORY, copy_into_class_directories
from uda_nb.data.inputs import load_samples


def read_png_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.png")}


def test_sorting_copies_images_and_overwrites_nothing(finished_run, target, run_cli, tmp_path):
    original_files = read_png_files(target)
    output_directory = tmp_path / "sorted"
    existing_path = tmp_path / "photo 0.png"
    existing_path.write_bytes(b"existing")
    copy_into_class_directories(output_directory, [(existing_path, "NA")])
    for _ in range(2):
        assert run_cli("predict", finished_run.folder, target, "--sort-into", output_directory)[0] == 0
    assert (output_directory / "NA/photo 0.png").read_bytes() == b"existing"
    assert read_png_files(target) == original_files
    assert sorted(read_png_files(output_directory).values()) == sorted([b"existing", *original_files.values()])


def test_sorting_into_the_input_directory_is_rejected(finished_run, target, run_cli):
    _, output = run_cli("predict", finished_run.folder, target, "--sort-into", target / "sorted")
    assert "read again" in output


def test_sorting_into_the_users_own_directory_is_rejected(finished_run, target, run_cli, tmp_path):
    directory = write_class_directories(tmp_path / "labelled")
    original_paths = set(directory.rglob("*"))
    for images in (target, directory / "NA"):
        assert "holds other files" in run_cli("predict", finished_run.folder, images, "--sort-into", directory)[1]
    assert set(directory.rglob("*")) == original_paths


def test_directory_from_an_earlier_release_is_accepted(finished_run, target, run_cli, tmp_path):
    command = ("predict", finished_run.folder, target, "--sort-into", tmp_path)
    assert run_cli(*command)[0] == 0
    (tmp_path / MARKER_DIRECTORY).rmdir()
    copy_path = next(tmp_path.glob("*/*.png"))
    partial_path = copy_path.with_name(f".{copy_path.name}.{'0' * 32}.part")
    partial_path.write_bytes(copy_path.read_bytes()[:100])
    assert run_cli(*command)[0] == 0
    assert not partial_path.exists()


def test_sorting_warns_of_a_copy_under_another_label(target, tmp_path, caplog):
    for label, should_warn in (("mug", False), ("mug", False), ("pen", True)):
        copy_into_class_directories(tmp_path, [(target / "NA/photo 0.png", label)])
        assert ("under another label" in caplog.text) == should_warn


def test_sorting_keeps_modes_and_takes_long_names(tmp_path):
    paths = [tmp_path / camera / ("写" * 83 + "aa.png") for camera in "ab"]  # 255 bytes
    for path, mode in zip(paths, (0o600, 0o444), strict=True):
        path.parent.mkdir()
        path.write_text(path.parent.name)
        path.chmod(mode)
    copy_into_class_directories(tmp_path / "sorted", [(path, "mug") for path in paths])
    modes = {path.read_text(): stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "sorted/mug").iterdir()}
    assert modes == {"a": 0o600, "b": 0o444}


def test_unfinished_copy_is_never_read_as_an_image(target, tmp_path, monkeypatch):
    sample_counts = []

    def copy_and_count_samples(path, destination):
        destination.write_bytes(path.read_bytes())
        sample_counts.append(len(load_samples(tmp_path)))  # what a crash at this point would leave

    copy_into_class_directories(tmp_path, [(target / "NA/photo 0.png", "mug")])
    monkeypatch.setattr(shutil, "copyfile", copy_and_count_samples)
    copy_into_class_directories(tmp_path, [(target / "NA/photo 1.png", "mug")])
    assert sample_counts == [1]


def test_evaluate_and_refine_read_escaped_class_names(source, target, run_cli, tmp_path):
    classes = ["a/b", "con", "no_label"]
    paths = sorted(source.rglob("*.png"))
    labels = [name for name in classes for _ in range(len(paths) // len(classes))]
    run = adapt((paths, labels), target, out=tmp_path / "run", closed_set=True, **FAST_OPTIONS)
    assert run_cli("predict", run.folder, target, "--sort-into", tmp_path / "sorted")[0] == 0
    scores = run.evaluate(tmp_path / "sorted")
    assert (scores["accuracy"], scores["images"], scores["skipped"]) == (100, 18, {})
    assert run.refine(tmp_path / "next", tmp_path / "sorted").summary["read"]["shots"] == 18
