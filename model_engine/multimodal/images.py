"""Checks and decodes image files.

The orchestrator and the workers both use this module, so they see the same pixels.
"""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from baton.errors import InvalidRequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_FILE_BYTES = 20 << 20
MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200


def open_image(data: bytes, name: str = "the image") -> Image.Image:
    """Opens an image file and checks it against the limits. It reads only the header.

    `name` is what an error message calls the image.
    """
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequestError(
            f"{name} has {len(data)} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB"
        )
    try:
        image = Image.open(BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidRequestError(
            f"{name} has more than the limit of {MAX_PIXELS} pixels"
        ) from None
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"{name} is broken, or in none of the formats {', '.join(FORMATS)}"
        ) from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise _broken_image_error(name, error) from None
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise InvalidRequestError(
            f"{name} has {width} x {height} pixels, and the limit is {MAX_PIXELS} pixels"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequestError(
            f"{name} has {width} x {height} pixels, "
            f"and its aspect ratio may be at most {MAX_ASPECT_RATIO}"
        )
    return image


def decode_image(data: bytes, name: str = "the image") -> Image.Image:
    """Decodes an image as a viewer shows it: upright, in RGB, on white where it is transparent.

    Of an animation, it returns the first frame.
    """
    image = open_image(data, name)
    try:
        image.load()
        with suppress(Exception):  # viewers show an image whose EXIF data is broken, too
            ImageOps.exif_transpose(image, in_place=True)
        return _convert_to_rgb(image)
    except Exception as error:
        raise _broken_image_error(name, error) from None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip and not scale
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _broken_image_error(name: str, error: Exception) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is a broken image file: {str(error)[:200]}")
