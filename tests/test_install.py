"""The declared and pinned requirements, the ./run script, and installs outside the checkout."""

import ast
import csv
import os
import re
import shutil
import subprocess
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
CONSTRAINTS = ".ci/constraints.txt"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
LATEST_PYTHON_VERSION = "3.15"
DEV_EXTRAS = ["data", "scientific", "notebook", "lora"]
# Imported only for a model that the user created with this library.
USER_SUPPLIED_MODULES = {"transformers"}

# Logs its arguments. `venv` creates an interpreter of the requested version; a call that matches $UV_FAILS_ON fails.
MOCK_UV = r"""
echo "$*" >> "$UV_CALL_LOG"
case "$*" in
  $UV_FAILS_ON) exit 2 ;;
  venv*)
    mkdir -p "$4/bin"
    printf '#!/bin/sh\necho Python %s.0\n' "$3" > "$4/bin/python"
    chmod +x "$4/bin/python" ;;
  "pip compile"*) printf '%s\n' cuda-toolkit==13.0 numpy==2.6.0 nvidia-cublas==13.0 torch==2.16.0+cpu triton==3.9.0 ;;
esac
"""


def read_requirements(*extras):
    """Return the requirements of the package and of `extras`, by canonical name."""
    parser = ConfigParser()
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    keys = ["requirements", *(f"{extra}_requirements" for extra in extras)]
    requirements = [Requirement(text) for key in keys for text in parser["DEFAULT"][key].split()]
    return {canonicalize_name(requirement.name): requirement for requirement in requirements}


def find_imported_modules(paths):
    """Return the top-level names of the absolute imports in the Python files `paths`."""
    modules = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


def test_every_imported_library_is_declared():
    declared = read_requirements(*DEV_EXTRAS, "benchmark", "log").keys()
    modules = find_imported_modules(ROOT.glob("uda_nb/**/*.py"))
    modules -= {"uda_nb", *sys.stdlib_module_names, *USER_SUPPLIED_MODULES}
    distributions = packages_distributions()
    undeclared = [
        module for module in modules if declared.isdisjoint(map(canonicalize_name, distributions.get(module, [module])))
    ]
    assert "torch" in modules
    assert undeclared == []


def test_pins_satisfy_the_requirements_and_allow_any_torch_build():
    text = (ROOT / CONSTRAINTS).read_text()
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", text))
    for name, requirement in read_requirements(*DEV_EXTRAS, "dev").items():
        assert name in pins and pins[name] in requirement.specifier, f"{requirement} is not pinned: run ./run pin"
    assert re.findall(r"://|\+|nvidia-|cuda-|triton", text) == []


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the files that ./run reads, next to mocks of uv and uda-nb."""
    directory = tmp_path / "my checkout"
    (directory / ".ci").mkdir(parents=True)
    for name in ("run", "settings.ini", "setup.py", ".python-version", CONSTRAINTS):
        shutil.copy(ROOT / name, directory / name)
    write_script(tmp_path / "bin/uv", MOCK_UV)
    write_script(tmp_path / "bin/uda-nb", 'echo "uda-nb $*"')
    return directory


def invoke_run(checkout, command="demo", uv_fails_on="no call", expected_status=0):
    """Run `./run command` from outside `checkout`, and return the arguments of each call to uv."""
    call_log = checkout.parent / "uv.log"
    call_log.write_text("")
    environment = {"PATH": f"{checkout.parent}/bin:{os.defpath}", "UV_CALL_LOG": call_log, "UV_FAILS_ON": uv_fails_on}
    process = subprocess.run(
        [checkout / "run", command], cwd=checkout.parent, env=environment, capture_output=True, text=True
    )
    assert process.returncode == expected_status, process.stderr
    assert process.stdout == ("uda-nb demo\n" if command == "demo" and expected_status == 0 else "")
    return call_log.read_text().splitlines()


def test_run_installs_the_pinned_versions_once(checkout):
    venv_call, install_call = invoke_run(checkout)
    assert venv_call.startswith(f"venv --python {PYTHON_VERSION} ")
    assert f"--constraints {CONSTRAINTS}" in install_call and "--torch-backend auto" in install_call
    assert invoke_run(checkout) == []


@pytest.mark.parametrize("python_script", ["echo Python 3.15.1", "exit 127"], ids=["other version", "broken"])
def test_run_recreates_a_venv_with_an_unusable_interpreter(checkout, python_script):
    invoke_run(checkout)
    write_script(checkout / ".venv/bin/python", python_script)
    assert [call.split()[0] for call in invoke_run(checkout)] == ["venv", "pip"]


def test_run_recreates_the_venv_of_a_moved_checkout(checkout):
    invoke_run(checkout)
    moved_checkout = checkout.rename(checkout.with_name("moved"))
    assert [call.split()[0] for call in invoke_run(moved_checkout)] == ["venv", "pip"]


@pytest.mark.parametrize("name", [CONSTRAINTS, "settings.ini", "setup.py"])
def test_run_reinstalls_when_requirements_change(checkout, name):
    invoke_run(checkout)
    with (checkout / name).open("a") as file:
        file.write("# changed\n")
    assert [call.split()[0] for call in invoke_run(checkout)] == ["pip"]


def test_run_falls_back_to_the_default_index(checkout):
    fallback_call = invoke_run(checkout, uv_fails_on="*--torch-backend*")[-1]
    assert f"--constraints {CONSTRAINTS}" in fallback_call and "--torch-backend" not in fallback_call


def test_run_retries_a_failed_install(checkout):
    invoke_run(checkout, uv_fails_on="pip install*", expected_status=2)
    assert [call.split()[0] for call in invoke_run(checkout)] == ["pip"]


def test_pin_omits_gpu_libraries_and_local_version_tags(checkout):
    invoke_run(checkout, "pin")
    assert (checkout / CONSTRAINTS).read_text().splitlines()[1:] == ["numpy==2.6.0", "torch==2.16.0"]


def test_failed_pin_keeps_the_constraints(checkout):
    invoke_run(checkout, "pin", uv_fails_on="pip compile*", expected_status=2)
    assert (checkout / CONSTRAINTS).read_text() == (ROOT / CONSTRAINTS).read_text()


@pytest.mark.skipif(not os.environ.get("CI"), reason="builds environments; set CI=true to run it")
@pytest.mark.parametrize(("origin", "python_version"), [("wheel", PYTHON_VERSION), ("git", LATEST_PYTHON_VERSION)])
def test_installed_package_adapts_outside_the_checkout(origin, python_version, source, target, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["VIRTUAL_ENV"] = str(tmp_path / "venv")

    def run_command(*command, check=True):
        return subprocess.run(command, cwd=tmp_path, env=environment, check=check, stdout=subprocess.PIPE, text=True)

    interpreter = run_command("uv", "python", "find", "--system", python_version, check=False).stdout.strip()
    if not interpreter and python_version == LATEST_PYTHON_VERSION:
        pytest.skip(f"Python {python_version} is not installed")
    run_command("git", "clone", "--quiet", ROOT, "clone")
    package = f"git+{(tmp_path / 'clone').as_uri()}"
    if origin == "wheel":
        run_command("uv", "build", "--quiet", "clone", "--out-dir", "dist")
        (package,) = tmp_path.glob("dist/*.whl")
    run_command("uv", "venv", "--quiet", "--python", interpreter, "venv")
    run_command("uv", "pip", "install", "--quiet", "--constraints", f"clone/{CONSTRAINTS}", package)

    installed = set(re.findall(r"(?m)^([\w-]+)==", run_command("uv", "pip", "freeze").stdout))
    assert installed.isdisjoint(["nbdev", "fastcore", "jupyterlab", "pyarrow", "imagecodecs", "anywidget"])
    assert ("onnxruntime" in installed) == (python_version == PYTHON_VERSION)

    options = ["--backbone", "small-cnn", "--size", "32", "--steps", "2", "--device", "cpu"]
    run_command(tmp_path / "venv/bin/uda-nb", "adapt", source, target, "--out", "run", *options)
    with (tmp_path / "run/predictions.csv").open(encoding="utf-8") as file:
        assert len(list(csv.DictReader(file))) == len(list(target.rglob("*.png")))
