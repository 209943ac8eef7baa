"""What the report's static HTML reveals."""

import re

import pandas as pd
from test_open_set import DISTANT_CLASS, DISTANT_TARGET, SOURCE

from uda_nb import adapt
from uda_nb.pipeline import outputs


def test_ambiguous_cluster_names_no_image_of_the_audit_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "CLUSTER_EXAMPLE_COUNT", len(DISTANT_CLASS))
    run = adapt(SOURCE, DISTANT_TARGET, out=tmp_path / "run", steps=20)
    member_names = {name for cluster in run.summary["ambiguous_clusters"] for name in cluster["examples"]}
    audit_names = set(pd.read_csv(run.folder / "spot_check.csv", dtype=str).path)
    assert member_names & audit_names

    example_lists = re.findall(r"</b>, such as (.*)\.<br>", (run.folder / "report.html").read_text(encoding="utf-8"))
    assert set(", ".join(example_lists).split(", ")) == member_names - audit_names
