"""An ONNX export's metadata is enough to reproduce the pixels and probabilities of `predict`."""

import json
from itertools import product

import numpy as np
import onnxruntime
import pytest
from PIL import ExifTags, Image, ImageOps

from uda_nb import load
from uda_nb.data.images import DECODING_VERSION, Preprocessing, decode
from uda_nb.storage.weights import describe_preprocessing


def is_white_ink(image, rule):
    is_visible = np.asarray(image.getchannel("A")) > rule["max_transparent_alpha"]
    is_white = np.asarray(image.convert("L"))[is_visible] >= rule["min_white_luma"]
    is_mostly_white = is_white.sum() > rule["white_fraction"] * is_visible.sum()
    if rule["transparent_fraction"] is None:
        return is_mostly_white
    transparent_count = (~is_visible).sum()
    return (
        is_mostly_white
        and transparent_count > rule["transparent_fraction"] * is_visible.size
        and transparent_count > rule["transparent_to_dark_ratio"] * (~is_white).sum()
    )


def load_pixels(path, preprocessing):
    """The example of the reference, which uses only Pillow, NumPy and the metadata `preprocessing`."""
    image = Image.open(path)
    image.draft(None, preprocessing["jpeg_draft_size"])
    if preprocessing["exif_transpose"]:
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        rule = preprocessing["white_ink"]
        background = rule["background"] if rule and is_white_ink(image, rule) else preprocessing["background"]
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    interpolation = Image.Resampling[preprocessing["interpolation"].upper()]
    image = image.convert("RGB").resize(preprocessing["resize"], interpolation)
    return np.atleast_3d(image.convert(preprocessing["mode"]))


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    generator = np.random.default_rng(0)

    def make_noise(height, width, channel_count=3):
        return generator.integers(0, 256, (height, width, channel_count), np.uint8)

    for height in (40, 95, 96, 200, 500):  # on both sides of each draft scale
        Image.fromarray(make_noise(height, height + 31)).save(directory / f"{height}.jpg")
    photo = Image.fromarray(make_noise(120, 210))
    exif = Image.Exif()
    for orientation in range(1, 9):
        exif[ExifTags.Base.Orientation] = orientation
        photo.save(directory / f"orientation {orientation}.jpg", exif=exif)
    photo.convert("CMYK").save(directory / "cmyk.jpg")
    photo.convert("P").save(directory / "palette.gif", transparency=0)
    translucent = Image.fromarray(make_noise(40, 50, 4))
    translucent.save(directory / "translucent.png", exif=exif)
    translucent.convert("LA").save(directory / "translucent gray.png")
    for transparent_fraction, dark_fraction in product((0.03, 0.07, 0.3, 0.9, 1), (0, 0.08, 0.14, 0.25)):
        white = np.full((40, 50, 4), 255, np.uint8)
        white[generator.random((40, 50)) < dark_fraction, :3] = 0
        white[generator.random((40, 50)) < transparent_fraction, 3] = 0
        Image.fromarray(white).save(directory / f"white {transparent_fraction} {dark_fraction}.png")
    return sorted(directory.iterdir())


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("rules", range(1, DECODING_VERSION + 1))
def test_metadata_reproduces_the_decoded_pixels(rules, channel_count, image_paths):
    preprocessing = Preprocessing(28, 32, (0.5,) * channel_count, (0.5,) * channel_count, rules=rules)
    metadata = json.loads(json.dumps(describe_preprocessing(preprocessing)))
    for path in image_paths:
        expected = decode(path.read_bytes(), preprocessing.resize, channel_count, rules)
        assert np.array_equal(load_pixels(path, metadata), expected), path.name


def test_server_that_follows_the_metadata_matches_predict(finished_run, image_paths, tmp_path):
    run = load(finished_run.folder, precision="float32")
    run.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    images = np.stack([load_pixels(path, metadata["preprocessing"]) for path in image_paths])
    (probabilities,) = session.run(None, {"images": images})
    np.testing.assert_allclose(probabilities, run.predict_proba(image_paths)[metadata["classes"]], atol=1e-4)
