import ast
import json
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts)


PACKAGES = [
    "core",
    "components",
    "data",
    "models",
    "training",
    "methods",
    "storage",
    "annotation",
    "reporting",
    "pipeline",
    "speed",
    "app",
]


def build_import_graph():
    """The modules that each module imports, including those in functions and under `TYPE_CHECKING`."""
    paths = {f"{path.parent.name}.{path.stem}": path for path in ROOT.glob("uda_nb/*/[!_]*.py")}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                name = resolve_name("." * node.level + (node.module or ""), f"uda_nb.{path.parent.name}")
                candidates = [name, *(f"{name}.{alias.name}" for alias in node.names)]
                graph[module] |= {candidate.removeprefix("uda_nb.") for candidate in candidates} & paths.keys()
    return graph


def get_layer(module):
    return PACKAGES.index(module.partition(".")[0])


def test_packages_import_only_from_lower_layers():
    edges = [(module, imported) for module, imports in build_import_graph().items() for imported in imports]
    assert len(edges) > 100
    assert [(module, imported) for module, imported in edges if get_layer(imported) > get_layer(module)] == []


def test_imports_have_no_cycle():
    graph = build_import_graph()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_public_functions_and_classes_have_docstrings():
    undocumented = [
        f"{path.stem}.{node.name}"
        for path in ROOT.glob("uda_nb/*/*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert undocumented == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_executed_and_their_relative_links_resolve(path):
    cells = json.loads(path.read_text())["cells"]
    outputs = [output["output_type"] for cell in cells for output in cell.get("outputs", [])]
    assert "error" not in outputs and (outputs or all(cell["cell_type"] == "markdown" for cell in cells))
    prose = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", prose) if not (path.parent / link).exists()] == []


def test_readme_relative_links_resolve():
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert links and [link for link in links if not (ROOT / link).exists()] == []


def test_core_notebooks_have_exercises_and_get_colab_buttons(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns("4_library", "results"))
    shutil.copy(ROOT / "settings.ini", tmp_path)
    for address in ("https://github.com/old/name", "https://github.com/example/uda.git"):
        subprocess.run([sys.executable, ROOT / ".ci/address.py", address], cwd=tmp_path, check=True)
    texts = {path.name: path.read_text() for path in (tmp_path / "nbs").rglob("*.ipynb")}
    core = [name for name, text in texts.items() if f"github/example/uda/blob/main/nbs/1_learn/{name}" in text]
    assert len(core) == 11 and all(texts[name].count("<summary>Answer") == 2 for name in core)
    assert 'REPOSITORY = \\"https://github.com/example/uda\\"' in texts["13_table1_on_a_gpu.ipynb"]
    assert not any("old/name" in text for text in [*texts.values(), (tmp_path / "settings.ini").read_text()])
    installers = [texts[name] for name in [*core, "13_table1_on_a_gpu.ipynb"]]
    assert all("%pip install" in text and "%pip install --quiet" not in text for text in installers)
