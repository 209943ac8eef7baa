"""Scientific files decode like their 8-bit references."""

import sys
from io import BytesIO

import imagecodecs
import matplotlib.cbook
import numpy as np
import pytest
import tifffile
from conftest import FAST_OPTIONS, require_data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from uda_nb import DomainAdapter, UserError, adapt, load
from uda_nb.data.benchmarks import load_task
from uda_nb.data.images import ImageDecodeError, convert_to_uint8, decode

PHOTO = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((64, 48))
PHOTO = ImageOps.autocontrast(PHOTO, 0.5, preserve_tone=True)  # so that a contrast stretch changes little


def encode_tiff(values, **options):
    buffer = BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def encode_with_pillow(image, image_format="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def set_first_pixel(values, value):
    values[0, 0] = value
    return values


def append_channel(values, fill):
    return np.dstack([values, np.full_like(values[..., 0], fill)])


encode_png = imagecodecs.png_encode
# Each function encodes 8-bit values, passed as uint16, as the bytes of a file.
GRAY_ENCODERS = {
    "8 bits in 16": encode_png,
    "10 bits in 16": lambda values: encode_png(values * 4),
    "12 bits in 16": lambda values: encode_tiff(values * 16, compression="lzw"),
    "12 bits, packed": lambda values: encode_tiff(values * 16, bitspersample=12),
    "14 bits, big-endian": lambda values: encode_tiff(values * 64, byteorder=">"),
    "15 bits, JPEG 2000": lambda values: encode_with_pillow(Image.fromarray(values * 128), "JPEG2000"),
    "12-bit PGM": lambda values: encode_with_pillow(Image.fromarray(values * 16), "PPM"),
    "thermal": lambda values: encode_tiff(51_000 + values * 4),
    "a hot pixel": lambda values: encode_tiff(set_first_pixel(values * 4, 65535)),
    "float, 0 to 255": lambda values: encode_tiff(values.astype("f4")),
    "float, tiny": lambda values: encode_tiff(set_first_pixel(values * 1e-9, np.nan), bigtiff=True),
    "signed": lambda values: encode_tiff(values.astype("i2") * 8 - 1000),
    "signed, 32 bits": lambda values: encode_with_pillow(Image.fromarray(values.astype("i4") * 8 - 1000), "TIFF"),
    "white is zero": lambda values: encode_tiff(65535 - values * 257, photometric="miniswhite"),
    "rotated": lambda values: encode_tiff(np.rot90(values) * 16, extratags=[(274, "H", 1, 6)]),
    "many hot pixels": lambda values: encode_png(
        np.where(np.arange(values.size).reshape(values.shape) % 400 == 0, 65535, values * 4).astype("u2")
    ),
    "no data": lambda values: encode_tiff(
        np.where(np.arange(values.size).reshape(values.shape) < 9, -9999, values.astype("f4")),
        extratags=[(42113, "s", 0, "-9999")],
    ),
    "a large profile": lambda values: encode_with_pillow(
        Image.fromarray(values.astype("u1")), icc_profile=bytes(1_300_000)
    ),
}
COLOR_ENCODERS = {
    "12-bit PNG": lambda values: encode_png(values * 16),
    "12-bit PNG, opaque": lambda values: encode_png(append_channel(values * 16, 65535)),
    "12-bit TIFF": lambda values: encode_tiff(values * 16, photometric="rgb"),
    "float TIFF, in planes": lambda values: encode_tiff(
        np.moveaxis(values, 2, 0).astype("f4"), photometric="rgb", planarconfig="separate"
    ),
    "infrared": lambda values: encode_tiff(
        append_channel(values, 30).astype("u1"), photometric="rgb", extrasamples=["unspecified"]
    ),
    "infrared, called alpha": lambda values: encode_tiff(np.dstack([values, values[..., 0]]) * 16, photometric="rgb"),
    "12-bit alpha": lambda values: encode_png(append_channel(values * 16, 4095)),
    "10-bit JPEG 2000": lambda values: imagecodecs.jpeg2k_encode(values * 4),
    "ImageJ composite": lambda values: encode_tiff(
        np.moveaxis(values, 2, 0) * 16, imagej=True, metadata={"axes": "CYX"}
    ),
    "four bands": lambda values: encode_tiff(
        append_channel(values * 16, 30), photometric="minisblack", planarconfig="contig"
    ),
}


def encode_with_reference(name, photo):
    """The bytes of `photo` in the encoding `name`, and as an 8-bit PNG."""
    reference = photo.convert("L" if name in GRAY_ENCODERS else "RGB")
    encode = (GRAY_ENCODERS | COLOR_ENCODERS)[name]
    return encode(np.asarray(reference).astype("u2")), encode_with_pillow(reference)


@pytest.mark.parametrize("name", GRAY_ENCODERS | COLOR_ENCODERS)
def test_scientific_file_matches_reference_and_is_unreadable_when_truncated(name):
    content, reference = encode_with_reference(name, PHOTO)
    assert np.abs(decode(content, 32).astype(int) - decode(reference, 32)).mean() < 3
    with pytest.raises(ImageDecodeError):
        decode(content[: len(content) // 2], 32)


RGB = np.asarray(PHOTO)
RGBA = append_channel(RGB, 255)
RGBA[:10, :, 3] = 0
PLAIN_FILES = {
    "RGB TIFF": encode_tiff(RGB, compression="lzw"),
    "RGBA TIFF": encode_tiff(RGBA, extrasamples=["unassalpha"]),
    "gray BigTIFF": encode_tiff(RGB[..., 0], bigtiff=True),
    "RGB OME-TIFF": encode_tiff(RGB, ome=True),
    "ImageJ stack": encode_tiff(np.moveaxis(RGB, 2, 0), imagej=True, metadata={"axes": "ZYX"}),
    "palette TIFF": encode_with_pillow(PHOTO.convert("P"), "TIFF"),
    "RGBA PNG": encode_png(RGBA),
    "RGB JPEG 2000": encode_with_pillow(PHOTO, "JPEG2000"),
    "RGBA JPEG 2000": encode_with_pillow(Image.fromarray(RGBA), "JPEG2000", no_jp2=True),
}


@pytest.mark.parametrize("name", PLAIN_FILES)
def test_plain_file_decodes_without_scientific_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "tifffile", None)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    expected = Image.open(BytesIO(PLAIN_FILES[name])).convert("RGBA")
    assert np.array_equal(decode(PLAIN_FILES[name], 32), decode(expected, 32))


@pytest.mark.parametrize("name", [*COLOR_ENCODERS, "12 bits in 16", "signed", "float, tiny"])
def test_high_bit_depth_requires_scientific_extra(name, monkeypatch):
    content, _ = encode_with_reference(name, PHOTO)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(UserError, match=r'needs imagecodecs.*pip install "\.\[scientific\]"'):
        decode(content, 32)


@pytest.mark.parametrize("metadata_format", ["imagej", "ome"])
def test_missing_scientific_extra_stops_command(metadata_format, source, run_cli, tmp_path, monkeypatch):
    channels = encode_tiff(
        np.moveaxis(RGB, 2, 0), photometric="minisblack", metadata={"axes": "CYX"}, **{metadata_format: True}
    )
    (tmp_path / "target").mkdir()
    (tmp_path / "target/channels.tif").write_bytes(channels)
    PHOTO.save(tmp_path / "target/plain.png")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    status, output = run_cli(
        "adapt", source, tmp_path / "target", "--out", tmp_path / "run", "--backbone", FAST_OPTIONS["backbone"]
    )
    assert status != 0
    assert 'needs tifffile. In the uda_nb checkout, run: pip install ".[scientific]"' in output


@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 8}, {"tile": (16, 16)}])
@pytest.mark.parametrize(
    ("values", "options"),
    [
        (RGB[..., 0].astype("u2") * 16, {"bitspersample": 12}),
        (RGB.astype("u2") * 16, {"compression": "lzw"}),
        (RGB, {}),
        (RGB, {"compression": "jpeg"}),
        (RGBA, {"compression": "lzw"}),
    ],
)
@given(missing_bytes=st.integers(1, 1000))
def test_tiff_with_incomplete_strip_or_tile_is_truncated(values, options, layout, missing_bytes):
    with pytest.raises(ImageDecodeError, match="truncated"):
        decode(encode_tiff(values, **options, **layout)[:-missing_bytes], 32)


@require_data("office31")
def test_high_bit_depth_accuracy_is_within_two_points_of_8_bit(tmp_path):
    task = load_task("office31", "dslr", "webcam")
    source = task.source.pick(range(0, len(task.source), 2))
    target = task.target.pick(range(0, len(task.target), 3))
    model = DomainAdapter("source-only", backbone="resnet18.a1_in1k", size=96, steps=200).fit(source)
    photos = [Image.fromarray(decode(path.read_bytes(), 96)) for path in target.items]

    def compute_accuracy(encode, mode):
        paths = [tmp_path / f"{index}.img" for index in range(len(photos))]
        for path, photo in zip(paths, photos, strict=True):
            path.write_bytes(encode(np.asarray(photo.convert(mode)).astype("u2")))
        return 100 * model.score(paths, target.labels)

    gray_names = ["8 bits in 16", "12 bits in 16", "thermal", "float, 0 to 255", "signed", "white is zero"]
    for mode, encoders, names in [
        ("L", GRAY_ENCODERS, gray_names),
        ("RGB", COLOR_ENCODERS, ["12-bit PNG", "infrared"]),
    ]:
        expected = compute_accuracy(lambda values: encode_tiff(values.astype("u1")), mode)
        accuracies = {name: compute_accuracy(encoders[name], mode) for name in names}
        assert expected > 50
        assert accuracies == pytest.approx(dict.fromkeys(names, expected), abs=2)


@given(st.integers(0, 10**6), st.floats(1e-6, 1e6), st.floats(2, 1000))
def test_contrast_stretch_is_monotonic_and_invariant_to_offset_and_scale(seed, scale, offset):
    values = np.sort(np.random.default_rng(seed).normal(size=500))
    pixels = convert_to_uint8(values).astype(int)
    assert (np.diff(pixels) >= 0).all()
    assert (pixels[0], pixels[-1]) == (0, 255)
    assert np.abs(convert_to_uint8((values - 5 * offset) * scale) - pixels).max() <= 1


@pytest.mark.parametrize(("color", "background_level"), [("white", 0), ("black", 255), ("red", 255)])
def test_background_contrasts_with_foreground_of_transparent_image(color, background_level):
    icon = Image.new("RGBA", (96, 96))
    ImageDraw.Draw(icon).rectangle((20, 30, 76, 66), outline=color, width=4)
    pixels = decode(encode_with_pillow(icon), 96)
    assert pixels[0, 0, 1] == background_level
    assert pixels[31, 48, 1] == 255 - background_level


@pytest.mark.parametrize("tune", ["head", "all"])
def test_object_at_image_border_is_not_cropped(tune, tmp_path):
    def make_sample(label, number):
        pixels = np.random.default_rng([label, number]).integers(100, 140, (64, 64, 3), np.uint8)
        pixels[:, :3] = np.roll([255, 0, 0], label)
        return Image.fromarray(pixels), label

    source = [make_sample(index % 2, index) for index in range(20)]
    target = [make_sample(index % 2, 100 + index) for index in range(20)]
    adapt(source, target, out=tmp_path, tune=tune, **FAST_OPTIONS)
    assert load(tmp_path).evaluate(target)["accuracy"] == 100
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
