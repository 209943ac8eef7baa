"""Record the repository's GitHub address, and give each core notebook a Colab button and a cell that installs it."""

import re
import sys
from pathlib import Path

import nbformat

# Colab reads pip's output to decide whether to prompt for a restart, so %pip must not be quiet.
SETUP_CELL = """#| hide
#| eval: false
import sys

if "google.colab" in sys.modules:
    ![ -d /content/uda_nb_clone ] || git clone --quiet --depth 1 {address} /content/uda_nb_clone
    %pip install "/content/uda_nb_clone[data,notebook]" fastcore
    %cd /content/uda_nb_clone/nbs/1_learn"""
BUTTON_CELL = "[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({link})"

match = re.fullmatch(r"(https://github\.com/([\w.-]+/[\w.-]+?))(\.git|/)?", " ".join(sys.argv[1:]))
if not match:
    sys.exit("Give the address as https://github.com/OWNER/NAME.")
address, repository = match[1], match[2]
settings, course = Path("settings.ini"), Path("nbs/1_learn")
settings.write_text(re.sub(r"(?m)^git_url =.*", f"git_url = {address}", settings.read_text()))

for name in re.findall(
    r"\]\((\w+\.ipynb)\)", nbformat.read(course / "00_contents.ipynb", 4).cells[1].source.split("##")[0]
):
    notebook = nbformat.read(course / name, 4)
    link = f"https://colab.research.google.com/github/{repository}/blob/main/{course.as_posix()}/{name}"
    added = [
        nbformat.v4.new_markdown_cell(BUTTON_CELL.format(link=link), id="colab-button"),
        nbformat.v4.new_code_cell(SETUP_CELL.format(address=address), id="colab-set-up"),
    ]
    title, *rest = (cell for cell in notebook.cells if not cell.id.startswith("colab-"))
    notebook.cells = [title, *added, *rest]
    nbformat.write(notebook, course / name)

table1 = Path("nbs/2_experiments/13_table1_on_a_gpu.ipynb")
text = re.sub(
    r'"REPOSITORY = \\".*?\\"', lambda _: f'"REPOSITORY = \\"{address}\\"', table1.read_text(encoding="utf-8")
)
table1.write_text(text, encoding="utf-8")
print("Done. Commit the notebooks, and push them to the branch main.")
