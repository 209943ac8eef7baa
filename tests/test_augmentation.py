"""The batched augmentations match torchvision, and draw independently for each image."""

import math

import matplotlib.cbook
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as vision

from uda_nb.data.augmentation import apply_random_crop
from uda_nb.data.randaugment import (
    COLOR_OPERATIONS,
    GEOMETRIC_OPERATIONS,
    apply_affine,
    apply_cutout,
    build_affine_matrices,
)

PHOTO = (
    vision.pil_to_tensor(Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((50, 50))) // 2 + 60
)
MAGNITUDES = torch.arange(1, 10) / 10
COLOR_REFERENCES = {
    "auto-contrast": lambda image, magnitude: vision.autocontrast(image),
    "equalize": lambda image, magnitude: vision.equalize(image),
    "brightness": lambda image, magnitude: vision.adjust_brightness(image, 0.05 + 0.9 * magnitude),
    "color": lambda image, magnitude: vision.adjust_saturation(image, 0.05 + 0.9 * magnitude),
    "contrast": lambda image, magnitude: vision.adjust_contrast(image, 0.05 + 0.9 * magnitude),
    "sharpness": lambda image, magnitude: vision.adjust_sharpness(image, 0.05 + 0.9 * magnitude),
    "posterize": lambda image, magnitude: vision.posterize(image, 4 + int(4 * magnitude)),
    "solarize": lambda image, magnitude: vision.solarize(image, math.ceil(256 * (1 - magnitude))),
}
GEOMETRIC_REFERENCES = {
    "rotate": lambda image, magnitude: vision.rotate(image, 30 * magnitude),
    "shear x": lambda image, magnitude: vision.affine(
        image, 0, [0, 0], 1, [math.degrees(math.atan(0.3 * magnitude)), 0]
    ),
    "shear y": lambda image, magnitude: vision.affine(
        image, 0, [0, 0], 1, [0, math.degrees(math.atan(0.3 * magnitude))]
    ),
    "translate x": lambda image, magnitude: vision.affine(image, 0, [-15 * magnitude, 0], 1, [0, 0]),
    "translate y": lambda image, magnitude: vision.affine(image, 0, [0, -15 * magnitude], 1, [0, 0]),
}


@pytest.mark.parametrize("name", COLOR_OPERATIONS)
def test_color_operations_match_torchvision_with_per_image_magnitudes(name):
    images = torch.stack([PHOTO + 5 * i for i in range(9)])
    expected = torch.stack(
        [COLOR_REFERENCES[name](image, magnitude) for image, magnitude in zip(images, MAGNITUDES.tolist(), strict=True)]
    )
    assert (COLOR_OPERATIONS[name](images, MAGNITUDES).int() - expected).abs().max() <= 1


@pytest.mark.parametrize("name", GEOMETRIC_OPERATIONS)
def test_geometric_operations_match_torchvision(name):
    magnitudes = torch.tensor([-0.8, -0.2, 0.4, 0.81])
    matrices = build_affine_matrices(torch.full((4,), GEOMETRIC_OPERATIONS.index(name)), magnitudes)
    expected = torch.stack([GEOMETRIC_REFERENCES[name](PHOTO, magnitude) for magnitude in magnitudes.tolist()])
    actual = apply_affine(PHOTO.expand(4, -1, -1, -1), matrices)
    assert (actual != expected).float().mean() < 0.05  # rounding differs halfway between pixels


def test_crop_and_flip_are_independent_per_image():
    torch.manual_seed(0)
    image = torch.arange(75, dtype=torch.uint8).view(5, 5, 3)
    windows = [image[top : top + 3, left : left + 3].permute(2, 0, 1) for top in range(3) for left in range(3)]
    expected_crops = torch.stack(windows + [window.flip(2) for window in windows])
    assert torch.equal(
        apply_random_crop(image.repeat(400, 1, 1, 1), 3, flip=True).unique(dim=0), expected_crops.unique(dim=0)
    )


def test_cutout_is_independent_per_image():
    torch.manual_seed(0)
    outputs = apply_cutout(torch.zeros(20, 1, 64, 64, dtype=torch.uint8), 16)
    assert (outputs == 127).sum((1, 2, 3)).max() == 256
    assert len(outputs.unique(dim=0)) == 20
