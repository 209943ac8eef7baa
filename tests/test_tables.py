"""Tables for a paper, and the command that each table shows."""

import csv
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uda_nb import UserError
from uda_nb.app import cli, studies
from uda_nb.app.commands import PLUGIN_PLACEHOLDER, get_command
from uda_nb.app.grids import SCALES, STUDIES, grid, study_trials, variant
from uda_nb.app.studies import get_curves, outcomes, run_study
from uda_nb.app.table_text import escape_latex, escape_markdown, shorten_task_names
from uda_nb.app.tables import table
from uda_nb.core.files import compute_hash
from uda_nb.methods.recipes import Options, resolve_config
from uda_nb.pipeline import adapt as adapt_module

DEMO = [("printed", "handwritten")]
CAPTION = "=A1 [x](y) <b> 5% & top_k | it's $HOME\n```"


@pytest.fixture(autouse=True)
def no_plugins():
    cli.load_plugins(None)


@pytest.fixture
def parse_command(run_cli, monkeypatch):
    """Give a command to the real command line, and return the arguments of the function that would train."""
    calls = []

    def record_call(*arguments, **keywords):
        calls.append((arguments, keywords))
        raise UserError("Stopped before training.")

    monkeypatch.setattr(adapt_module, "adapt_benchmark", record_call)
    monkeypatch.setattr(studies, "run_study", record_call)

    def parse(command):
        assert run_cli(*shlex.split(command)[1:]) == (1, "Error: Stopped before training."), command
        return calls.pop()

    return parse


@pytest.mark.parametrize("name", STUDIES)
def test_command_resolves_to_the_settings_of_its_trial(name, parse_command):
    for trials in (study_trials(name, scale) for scale in SCALES):
        for trial in (trials[len(trials) // 3], trials[-1]):
            command = get_command(trial)
            arguments, keywords = parse_command(command)
            if command.startswith("uda-nb study"):
                assert {selected.key for selected in arguments[1]} == {trial.key}, command
                continue
            assert (*arguments, keywords["shots"]) == (trial.dataset, trial.source, trial.target, trial.shots)
            assert keywords["options"].precision == trial.precision
            assert resolve_config(keywords["options"], trial.shots > 0, trial.dataset) == trial.get_config(), command


def test_command_under_a_table_gives_the_recorded_result(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trials = grid("demo", DEMO, {"mine": variant("ent", steps=5, lr=0.01)}, seeds=2, shots=1)[1:]
    run_study("study", trials)
    results = outcomes(trials)
    displayed = table(results).beside({"theirs": [1]})._repr_markdown_()
    (command,) = re.findall("^uda-nb run .*", displayed, re.MULTILINE)
    assert run_cli(*shlex.split(command)[1:], "--out", "run")[0] == 0
    summary = json.loads(Path("run/run.json").read_text())
    for metric in ("accuracy", "calibration_error"):
        assert summary[metric] == pytest.approx(results[metric].item(), rel=1e-4)


def test_study_writes_tables_in_which_captions_stay_text(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = {"other": variant("source-only", steps=1), CAPTION: variant("source-only", steps=2)}
    trials = grid("demo", DEMO, rows, seeds=1, cut="50-images")
    monkeypatch.setitem(STUDIES, "mine", lambda scale: trials)
    assert "must end in" in run_cli("study", "mine", "--out", "table.pdf")[1]
    assert not Path("results").exists()

    *command, plugin_flag, plugin_path = shlex.split(get_command(trials[1]))[1:]
    assert (plugin_flag, plugin_path) == ("--plugin", PLUGIN_PLACEHOLDER)  # no file registers this study
    assert run_cli(*command, "--out", "table.tex", "--out", "table.md", "--out", "table.csv")[0] == 0
    assert r"=A1 {[}x](y) \textless{}b\textgreater{} 5\% \& top\_k" in Path("table.tex").read_text()
    assert r"| =A1 \[x\](y) \<b\> 5% \& top_k \| it's \$HOME \`\`\` |" in Path("table.md").read_text()
    assert "\n````sh\nuda-nb study mine" in Path("table.md").read_text()
    with open("table.csv", encoding="utf-8-sig", newline="") as file:
        (cell,) = csv.DictReader(file)
    assert (cell["row"], cell["seed_count"]) == (f"'{CAPTION}", "1")
    assert float(cell["mean"]) == outcomes(trials, "reproduced").accuracy[1]

    Path("table.tex").write_text("my paper")
    assert "has been edited" in run_cli(*command, "--out", "table.tex")[1]
    assert Path("table.tex").read_text() == "my paper"


def test_trial_that_needs_an_unregistered_study_has_no_command():
    (trial,) = grid("demo", DEMO, ["ent"], seeds=1)
    assert get_command(trial).startswith("uda-nb run demo")
    assert get_command(replace(trial, cut="third")) is None


def test_command_ignores_a_study_whose_data_is_missing(monkeypatch, tmp_path):
    monkeypatch.setitem(STUDIES, "elsewhere", lambda scale: grid(tmp_path / "missing", [("a", "b")], ["ent"]))
    assert get_command(grid("demo", DEMO, ["ent"], cut="third")[0]) is None


def test_table_refuses_two_trials_in_one_cell_and_seed():
    results = pd.DataFrame({"row": "dann", "task": "a→b", "seed": 0, "size": [112, 224], "accuracy": [70, 80]})
    with pytest.raises(UserError, match="row='dann' has several trials"):
        table(results)


def test_latex_bolds_the_best_of_our_rows():
    tasks = ["amazon→webcam", "dslr→amazon"] * 3
    results = pd.DataFrame({"row": list("aabbcc"), "task": tasks, "seed": 0, "accuracy": [9, 70, 80, 70.01, None, 5]})
    accuracies = table(results, mean=False).beside({"paper": [99, 1]})
    lines = accuracies.latex(bold="max", seed_counts=False, short_tasks=True).splitlines()
    assert lines[2] == r" & A$\rightarrow$W & D$\rightarrow$A \\"
    assert lines[4:8] == [
        r"a & 9.0 & \textbf{70.0} \\",
        r"b & \textbf{80.0} & \textbf{70.0} \\",
        r"c & not run & 5.0 \\",
        r"paper (published) & 99.0 & 1.0 \\",
    ]
    assert re.findall(r"textbf\{(.*?)\}", accuracies.latex(bold="min")) == ["9.0 (1)", "5.0 (1)"]
    with pytest.raises(UserError, match="bold=True"):
        accuracies.latex(bold=True)


@given(st.lists(st.text("abA", min_size=1, max_size=3), min_size=1, unique=True))
def test_different_tasks_have_different_short_names(domains):
    tasks = [f"{source}→{target}" for source in domains for target in domains]
    assert len(set(shorten_task_names(tasks).values())) == len(tasks)


@given(st.text("\\`*_[]<>$&%#{}~^ a"))
def test_escaped_text_has_no_active_character(text):
    assert re.sub(r"\\(.)", r"\1", escape_markdown(text)) == text
    assert not re.search(r"[\\`*\[\]<>$&]", re.sub(r"\\.", "", escape_markdown(text)))
    assert not re.search(r"[\\&%$#_{}~^]", re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*]\}", "", escape_latex(text)))


def test_curves_have_a_row_for_each_evaluation_of_a_tracked_trial():
    history = [{"step": 1, "accuracy": 10}, {"step": 2, "accuracy": 20}]
    results = pd.DataFrame({"row": ["tracked", "not run"], "task": "a→b", "seed": 0, "history": [history, None]})
    assert get_curves(results).values.tolist() == [["tracked", "a→b", 0, 1, 10], ["tracked", "a→b", 0, 2, 20]]
    with pytest.raises(UserError, match="track=True"):
        get_curves(results[1:])


def test_default_run_directory_keeps_its_released_hash():
    description = (
        b"Options(method='cdac', backbone=None, tune=None, recipe='tuned', size=None, seed=0, device=None, "
        b"precision=None, settings={}, log=None, names=None)"
    )
    assert cli._compute_run_hash(3, Options("cdac", compile=True)) == compute_hash(3, description)[:6]
