"""The stored schemas of `spot_check.json` and of the cards in `report.html`."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uda_nb import UserError
from uda_nb.data.decoding import compute_content_hash
from uda_nb.storage.annotation_files import (
    AUDIT_ROLE,
    QUERY_ROLE,
    AnnotationIndex,
    AnnotationRow,
    read_annotation_index,
    read_cards,
    write_annotation_index,
)

FORMAT_2_RUN = Path(__file__).with_name("format_2") / "labelled"
FORMAT_1_INDEX = {"images": 100, "disagreements": 2, "answers": {"1": [0, 1, "a.jpg"]}}
FORMAT_2_INDEX = FORMAT_1_INDEX | {"suggestions": {}, "places": {"1": 7}}
FORMAT_3_INDEX = {"format_version": 3, "run": "a", "images": 1, "disagreements": 0, "rows": {}}

indices = st.integers(0, 1000)
rows = st.builds(AnnotationRow, st.text(), st.text(), indices, indices, indices, st.just(QUERY_ROLE))


@given(st.builds(AnnotationIndex, st.text(), indices, indices, st.dictionaries(st.text(), rows, max_size=4)))
def test_index_round_trips(tmp_path_factory, index):
    directory = tmp_path_factory.mktemp("run")
    write_annotation_index(directory, index)
    assert read_annotation_index(directory) == index


def test_format_2_rows_are_keyed_by_content_hash():
    index = read_annotation_index(FORMAT_2_RUN)
    assert list(index.keys_by_number) == [str(number) for number in range(1, 43)]
    assert list(index.rows) == [compute_content_hash(FORMAT_2_RUN.parent / row.path) for row in index.rows.values()]


def test_format_1_index_is_migrated(tmp_path):
    (tmp_path / "spot_check.json").write_text(json.dumps(FORMAT_1_INDEX))
    row = AnnotationRow("1", "a.jpg", adapted_prediction=0, baseline_prediction=1, target_index=None, role=AUDIT_ROLE)
    assert read_annotation_index(tmp_path) == AnnotationIndex("", 100, 2, {"1": row}, has_content_hashes=False)


@pytest.mark.parametrize(
    "stored",
    [
        pytest.param(FORMAT_1_INDEX | {"places": {"1": 7}}, id="missing key"),
        pytest.param(FORMAT_2_INDEX | {"weights": {}}, id="unknown key"),
        pytest.param(FORMAT_2_INDEX | {"places": {}}, id="missing target index"),
        pytest.param(FORMAT_2_INDEX | {"answers": {"1": [0, 1]}}, id="short row"),
        pytest.param(FORMAT_3_INDEX | {"weights": {}}, id="unknown key in format 3"),
        pytest.param([], id="not an object"),
    ],
)
def test_corrupt_index_is_rejected(stored, tmp_path):
    (tmp_path / "spot_check.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="spot_check.json is corrupt"):
        read_annotation_index(tmp_path)


def test_cards_match_the_index_in_both_formats(finished_run):
    for directory in (FORMAT_2_RUN, finished_run.folder):
        index = read_annotation_index(directory)
        cards = read_cards(directory, index)
        assert [card["key"] for card in cards] == list(index.rows)
        for card in cards:
            assert card["fileName"] == Path(index.rows[card["key"]].path).name
            assert card["imageUri"].startswith("data:image/jpeg")


def test_missing_report_is_a_user_error(tmp_path):
    with pytest.raises(UserError, match="Fill in .*spot_check.csv"):
        read_cards(tmp_path, read_annotation_index(FORMAT_2_RUN))
