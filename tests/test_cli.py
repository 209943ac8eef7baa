"""The commands, their options and their error messages."""

import json
import subprocess
import sys

import pytest
from conftest import FAST_FLAGS, run_command
from hypothesis import given
from hypothesis import strategies as st

from uda_nb import UserError
from uda_nb.app import cli, cli_options
from uda_nb.methods.recipes import Options
from uda_nb.pipeline import adapt as adapt_module


def assert_one_line_error(result, message):
    status, output = result
    assert status == 1
    assert message in output
    assert "\n" not in output


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "uda_nb.app.cli", "--help"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0
    assert "verdict" in process.stdout
    assert " torch" not in process.stderr


def test_adapt_predict_and_evaluate(run_cli, source, target, tmp_path):
    run = tmp_path / "run"
    flags = ["--shots", source, "--closed-set", "--set", "source_prediction_weight=0.1", *FAST_FLAGS]
    assert run_cli("adapt", source, target, "--out", run, *flags)[0] == 0
    summary = json.loads((run / "run.json").read_text())
    assert summary["settings"]["source_prediction_weight"] == 0.1
    assert summary["settings"]["closed_set"]
    assert summary["steps"] == 40
    assert "accuracy" not in summary
    assert summary["seconds"] > summary["train_seconds"] > 0

    for _ in range(2):  # earlier predictions may be replaced
        assert run_cli("predict", run, target, "--out", tmp_path / "labels.csv")[0] == 0
    assert (tmp_path / "labels.csv").read_bytes() == (run / "predictions.csv").read_bytes()

    _, output = run_cli("evaluate", run, target)
    assert "Accuracy: 100.0%" in output
    assert "precision" in output
    assert "Confusion matrix" in output


def test_evaluate_lists_the_most_frequent_errors_first(capsys):
    cli._print_frequent_errors({"cup": {"cup": 9, "mug": 1}, "pen": {"cup": 3}})
    assert capsys.readouterr().out.splitlines() == [
        "3 images of pen were classified as cup.",
        "1 images of cup were classified as mug.",
    ]


def test_every_flag_reaches_its_field_of_options(run_cli, source, target, monkeypatch):
    received = []

    def record_options(task, out, options, callbacks):
        received.append(options)
        raise UserError("Stopped before training.")

    monkeypatch.setattr(adapt_module, "adapt_task", record_options)
    values = {name: f"{name}-value" for name in Options.list_keywords() if name != "compile"}
    values.update(size=64, seed=5)
    flags = [word for name, value in values.items() for word in (f"--{name}", value)]
    flags.append("--compile")
    run_cli("adapt", source, target, "--out", "unused", *flags, "--steps", 7, "--set", "lr=0.1", "--closed-set")
    (options,) = received
    assert options.compile
    assert {name: str(getattr(options, name)) for name in values} == {name: str(values[name]) for name in values}
    assert options.settings == {"steps": 7, "lr": "0.1", "closed_set": True}


@given(st.from_regex(r"x[a-z_]{0,8}", fullmatch=True), st.text())
def test_set_splits_at_the_first_equals_sign(name, value):
    assert cli_options.parse_settings([f" {name.replace('_', '-')} ={value}"]) == {name: value.strip()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "sda-tlc"], "nearest is 'sda-tcl'"),
        (["--backbone", "resnet500"], "Unknown backbone"),
        (["--tune", "some"], "Unknown tune mode"),
        (["--device", "abacus"], "Unknown device"),
        (["--precision", "float8"], "Unknown precision"),
        (["--size", "100000"], "size"),
        (["--steps", "0"], "steps=0"),
        (["--steps", "many"], "--steps"),
        (["--seed", "-1"], "seed=-1"),
        (["--set", "lr"], "NAME=VALUE"),
        (["--set", "lr=fast"], "fast"),
        (["--set", "ood_marign=0"], "nearest is 'ood_margin'"),
        (["--set", "hedge=0.1"], "Unknown anchor setting 'hedge'"),
        (["--set", "source_prediction_weight=2"], "source_prediction_weight="),
        (["--set", "seed=1"], "not a setting"),
        (["--set", "learning_rate=1"], " lr,"),
        (["--shots", "3"], "not a count"),
        (["--sed", "1"], "uda-nb adapt --help"),
    ],
)
def test_invalid_adapt_flag_is_a_one_line_error(flags, message, run_cli, source, target, tmp_path):
    assert_one_line_error(run_cli("adapt", source, target, "--out", tmp_path / "run", *FAST_FLAGS, *flags), message)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("verdict .", "not a finished run"),
        ("run office13 amazon webcam", "nearest is 'office31'"),
        ("study table9", "Unknown study"),
        ("study precision --shard 3/2", "3/2"),
        ("benchmark everything", "Unknown case"),
        ("predict run images", "--sort-into"),
        ("predict run images --out labels.txt", "must end in .csv"),
    ],
)
def test_invalid_command_is_a_one_line_error(command, message, run_cli):
    assert_one_line_error(run_cli(*command.split()), message)


def test_user_error_has_no_traceback(tmp_path):
    process = run_command("adapt", "absent", "absent", "--out", "run", cwd=tmp_path)
    assert process.returncode == 1
    assert process.stderr == "Error: absent does not exist.\n"


def test_benchmark_times_both_arms(run_cli, tmp_path):
    status, output = run_cli("benchmark", "head", "--rounds", "1", "--record", tmp_path / "speed.jsonl")
    record = json.loads((tmp_path / "speed.jsonl").read_text())
    assert status == 0
    assert "ratio" in output
    assert min(record["peak_gb"]) > 0
    assert record["ratio"] == pytest.approx(record["baseline_seconds"] / record["seconds"], rel=1e-3)


def test_console_script_keeps_output_exit_handlers_and_status(tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(f"file = open({str(tmp_path / 'notes.txt')!r}, 'w')\nfile.write('unflushed')")
    code = """
import atexit, sys
from uda_nb.app import cli

def main():
    cli.load_plugins([cli.Path(name) for name in sys.argv[2:]])
    atexit.register(print, "exit handler")
    sys.exit(int(sys.argv[1]))

cli.main = main
cli.run_console_script()
"""
    for status, plugins in [(0, []), (130, []), (0, [plugin])]:
        result = subprocess.run([sys.executable, "-c", code, str(status), *plugins], capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (status, "exit handler\n")
    assert (tmp_path / "notes.txt").read_text() == "unflushed"
