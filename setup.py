from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

DEV_EXTRAS = ("data", "scientific", "notebook", "lora")
OTHER_EXTRAS = ("transformers", "benchmark", "log", "dev")
extras = {name: settings[f"{name}_requirements"].split() for name in (*DEV_EXTRAS, *OTHER_EXTRAS)}
for name in DEV_EXTRAS:
    extras["dev"] += extras[name]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license="Apache-2.0",
    packages=find_packages(include=["uda_nb", "uda_nb.*"]),
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={"console_scripts": ["uda-nb = uda_nb.app.cli:run_console_script"]},
)
