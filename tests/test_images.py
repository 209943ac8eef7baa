"""Files in any mode or orientation decode like their plain RGB references, and corrupt files are skipped."""

import gc
import os
import struct
import zlib
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from types import FunctionType, ModuleType

import numpy as np
import pandas as pd
import pytest
from conftest import CLASSES, FAST_OPTIONS, make_image, write_class_directories
from PIL import ExifTags, Image, ImageDraw

from uda_nb import UserError, adapt
from uda_nb.core.files import compute_hash
from uda_nb.data.decoding import compute_content_hash, load_pixels
from uda_nb.data.images import ImageDecodeError, Preprocessing, decode
from uda_nb.data.inputs import load_samples
from uda_nb.data.tasks import Task

IMAGE = make_image(0, 0)
GRAY = IMAGE.convert("L")
GRAY_16_BIT = Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)
SMOOTH = make_image(1, 0).resize((3, 3)).resize((48, 40), Image.Resampling.BILINEAR)
INVERSE_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def make_oriented_case(orientation, image=IMAGE):
    """Store `image` transposed, with the EXIF `orientation` that restores it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return image.transpose(Image.Transpose[INVERSE_TRANSPOSES[orientation]]), {"exif": exif.tobytes()}, image


def fill_corner(image, fill):
    image = image.copy()
    image.paste(fill, (0, 0, 20, 20))
    return image


PALETTE = IMAGE.quantize(200)
# file name: the image, its save options, and its reference
LOSSLESS_CASES = {
    **{f"oriented{orientation}.png": make_oriented_case(orientation) for orientation in INVERSE_TRANSPOSES},
    "oriented.tif": make_oriented_case(6),
    "gray.png": (GRAY, {}, GRAY),
    "palette.png": (PALETTE, {}, PALETTE),
    "palette.gif": (fill_corner(PALETTE, 255), {"transparency": 255}, fill_corner(PALETTE.convert("RGB"), "white")),
    "cmyk.tif": (IMAGE.convert("CMYK"), {}, IMAGE),
    "transparent.png": (fill_corner(IMAGE.convert("RGBA"), (9, 9, 9, 0)), {}, fill_corner(IMAGE, "white")),
    "transparent gray.png": (fill_corner(GRAY.convert("LA"), (9, 0)), {}, fill_corner(GRAY, "white")),
    "16-bit.png": (GRAY_16_BIT, {}, GRAY),
    "16-bit.tiff": (GRAY_16_BIT, {}, GRAY),
    "lossless.webp": (IMAGE, {"lossless": True}, IMAGE),
    "plain.bmp": (IMAGE, {}, IMAGE),
    "UPPERCASE.PNG": (IMAGE, {}, IMAGE),
    "really a png.jpg": (IMAGE, {"format": "PNG"}, IMAGE),
    "no extension": (IMAGE, {"format": "PNG"}, IMAGE),
}
LOSSY_CASES = {
    "phone.heic": (SMOOTH, {"quality": 100}, SMOOTH),
    "oriented.heic": make_oriented_case(6, SMOOTH),
    "oriented.jpg": make_oriented_case(6, SMOOTH),
    "cmyk.jpg": (SMOOTH.convert("CMYK"), {"quality": 100}, SMOOTH),
}


@pytest.mark.parametrize("name", LOSSLESS_CASES | LOSSY_CASES)
def test_file_matches_reference_in_training_prediction_and_cache(name, finished_run, tmp_path):
    image, options, reference = (LOSSLESS_CASES | LOSSY_CASES)[name]
    image.save(tmp_path / name, **options)
    reference.convert("RGB").save(tmp_path / "reference.png")
    actual, expected = load_pixels(load_samples(tmp_path), Preprocessing(32, 36)).inputs[np.arange(2)].astype(int)
    assert np.abs(actual - expected).mean() <= (0 if name in LOSSLESS_CASES else 2)
    uncached = finished_run.predict(tmp_path)
    cached = finished_run.predict(tmp_path)
    pd.testing.assert_frame_equal(uncached, cached)
    assert uncached.label[0] == uncached.label[1]
    assert abs(uncached.confidence.diff()[1]) < 0.05


def make_page(transparent_box, stroke_width):
    """A white image with a black stroke and a transparent rectangle at its top left."""
    page = Image.new("RGBA", (40, 40), "white")
    page.paste("black", (20, 10, 20 + stroke_width, 40))
    page.paste((0, 0, 0, 0), transparent_box)
    return page


@pytest.mark.parametrize(
    ("transparent_box", "stroke_width"), [((0, 0, 2, 2), 0), ((0, 0, 2, 2), 4), ((0, 0, 40, 5), 4)]
)
def test_white_page_with_transparent_pixels_is_not_white_ink(transparent_box, stroke_width):
    page = make_page(transparent_box, stroke_width)
    assert np.array_equal(decode(page, 40), decode(make_page((0, 0, 0, 0), stroke_width), 40))
    assert [decode(page, 40, rules=rules)[0, 0, 0] for rules in (1, 2)] == [255, 0]  # stored runs keep their rules


def test_large_white_shape_is_white_ink():
    disc = Image.new("RGBA", (40, 40))
    ImageDraw.Draw(disc).ellipse((0, 0, 39, 39), "white")
    assert decode(disc, 40)[[0, 20], [0, 20], 0].tolist() == [0, 255]


def test_content_hash_is_independent_of_the_current_decoding_version():
    page = make_page((0, 0, 2, 2), 4)
    assert compute_content_hash(page) == compute_hash(page.size, decode(page, 40, rules=2).tobytes(), page.tobytes())


def test_jpeg_draft_decoding_matches_full_decoding(tmp_path):
    IMAGE.resize((2000, 1500)).save(tmp_path / "large.jpg")
    draft = decode((tmp_path / "large.jpg").read_bytes(), 64)
    full = decode(Image.open(tmp_path / "large.jpg"), 64)
    assert np.abs(draft.astype(int) - full).mean() < 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif", "gif", "heic"])
def test_truncated_file_is_unreadable(suffix, tmp_path):
    path = tmp_path / f"truncated.{suffix}"
    IMAGE.save(path)
    with pytest.raises(ImageDecodeError, match="corrupt"):
        decode(path.read_bytes()[: path.stat().st_size * 2 // 3], 32)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_zero_padded_partial_file_is_unreadable(suffix, tmp_path):
    path = tmp_path / f"partial.{suffix}"
    IMAGE.save(path, quality=95)
    content = path.read_bytes()
    assert np.array_equal(decode(content + bytes(100), 32), decode(content, 32))
    with pytest.raises(ImageDecodeError, match="truncated"):
        decode(content[: len(content) // 2] + bytes(len(content)), 32)


JPEG_OPTIONS = [
    {},
    {"optimize": True, "quality": 95},
    {"progressive": True},
    {"restart_marker_blocks": 1},
    {"progressive": True, "restart_marker_rows": 1},
]


def encode_jpeg(image, **options):
    buffer = BytesIO()
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg_without_end_marker_decodes_like_the_complete_file(mode, options):
    for number in range(20):
        content = encode_jpeg(make_image(0, number).convert(mode), **options)
        for incomplete in (content[:-1], content[:-2], content[:-2] + bytes(50)):
            assert np.array_equal(decode(incomplete, 8), decode(content, 8))


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_that_lacks_pixel_data_is_unreadable_at_any_length(options):
    content = encode_jpeg(IMAGE, **options)
    for length in range(1, len(content) - 4):
        with pytest.raises(ImageDecodeError):
            decode(content[:length], 8)


def test_corrupt_pillow_image_gets_no_prediction(finished_run, tmp_path):
    path = tmp_path / "truncated.png"
    IMAGE.save(path)
    path.write_bytes(path.read_bytes()[:900])
    with Image.open(path) as corrupt_image:
        assert finished_run.predict([corrupt_image, IMAGE]).label.isna().tolist() == [True, False]


@pytest.mark.parametrize("size", [16_000, 60_000])
def test_oversized_image_is_rejected_from_header(size, tmp_path):
    path = tmp_path / "huge.png"
    GRAY.save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", size, size) + content[24:29]
    with pytest.raises(ImageDecodeError, match="250 megapixels"):
        decode(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:], 32)


@pytest.mark.parametrize("tune", ["head", "all"])
def test_corrupt_files_are_reported_and_skipped(tune, tmp_path, caplog):
    source = write_class_directories(tmp_path / "source")
    target = write_class_directories(tmp_path / "target", dim=True)
    for root in (source, target):
        (root / "007/empty.jpg").touch()
        (root / "007/corrupt.png").write_bytes((root / "NA/photo 0.png").read_bytes()[:900])
        (root / "007/missing.jpg").symlink_to(tmp_path / "absent")
    run = adapt(source, target, out=tmp_path / "run", tune=tune, **FAST_OPTIONS)
    assert run.summary["read"] == {"source": 18, "target": 18}
    assert run.summary["skipped"] == {"source": 3, "target": 3}
    table = pd.read_csv(run.folder / "predictions.csv", keep_default_na=False, dtype=str)
    assert len(table) == 21
    assert list(table.label[:3]) == [""] * 3
    assert all(word in problem for word, problem in zip(["truncated", "empty", "opened"], table.problem, strict=False))
    assert list(table.label[3:]) == list(run.predict(target).label[3:])
    assert "empty.jpg" in (run.folder / "report.html").read_text()
    assert "corrupt.png" in (run.folder / "skipped.csv").read_text()


def test_modified_image_is_cache_miss(finished_run, tmp_path):
    path = tmp_path / "photo.bmp"
    labels = []
    for label in (0, 1):
        make_image(label, 0).save(path)
        os.utime(path, (0, 0))
        labels += list(finished_run.predict(path).label)
    assert labels == ["007", "NA"]


def iterate_reachable_objects(root):
    """Yield every object that `root` refers to, directly or not. Follows closures, but not modules or classes."""
    visited = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, type | ModuleType):
            continue
        visited[id(value)] = value
        yield value
        if isinstance(value, FunctionType):
            pending += [value.__closure__, value.__defaults__]
        elif isinstance(value, np.ndarray):
            pending.append(value.base)
        else:
            pending += gc.get_referents(value)


def contains_text(root, text):
    return any(isinstance(value, str | Path) and text in str(value) for value in iterate_reachable_objects(root))


@pytest.mark.parametrize("form", ["directory", "pairs", "array"])
def test_hidden_target_labels_are_unreachable_from_training_data(form, source, tmp_path):
    """The target's labels occur in no source label, so any reference to them is a leak, in a path or a data set too."""
    labels = ["held-out 0", "held-out 1"]
    images = [make_image(index, 0).resize((8, 8)) for index in range(2)]
    inputs = {
        "directory": write_class_directories(tmp_path, count=1, classes=labels),
        "pairs": list(zip(images, labels, strict=True)),
        "array": (np.stack(images), labels),
    }
    target = load_samples(inputs[form], labelled=True)
    task = Task(load_samples(source, labelled=True), target).read_inputs(
        lambda part: load_pixels(part, Preprocessing(8, 8))
    )
    training_data = task.build_training_data()

    assert contains_text(task, "held-out")
    assert contains_text(training_data, CLASSES[-1])
    assert not contains_text(training_data, "held-out")
    assert not contains_text(replace(training_data, target=training_data.target[:1]), "held-out")


def test_evicted_row_is_decoded_again_or_names_its_missing_file(tmp_path):
    paths = sorted(write_class_directories(tmp_path, count=1).rglob("*.png"))
    pixels = load_pixels(load_samples(paths), Preprocessing(8, 8), on_disk=False).inputs
    expected = pixels[np.array([1])]
    pixels.cache.execute("DELETE FROM rows", ())
    paths[2].unlink()

    assert np.array_equal(pixels[1:][np.array([0])], expected)
    with pytest.raises(UserError, match=f"{paths[2]} can no longer be read"):
        pixels[np.array([2])]
