"""Decodes an image file. The orchestrator and the workers both use this, so they see the same picture."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from baton.errors import InvalidRequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_FILE_BYTES = 20 << 20
MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200


def open_picture(data: bytes, name: str = "the image") -> Image.Image:
    """Reads and checks only the header."""
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequestError(
            f"{name} has {len(data)} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB"
        )
    try:
        picture = Image.open(BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidRequestError(
            f"{name} has more than the limit of {MAX_PIXELS} pixels"
        ) from None
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"{name} is broken, or in none of the formats {', '.join(FORMATS)}"
        ) from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise _broken(name, error) from None
    width, height = picture.size
    if width * height > MAX_PIXELS:
        raise InvalidRequestError(
            f"{name} has {width} x {height} pixels, and the limit is {MAX_PIXELS} pixels"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequestError(
            f"{name} has {width} x {height} pixels, and its aspect ratio may be at most {MAX_ASPECT_RATIO}"
        )
    return picture


def decode_picture(data: bytes, name: str = "the image") -> Image.Image:
    """As a viewer shows it: upright, in RGB, on white where it is transparent. Of an animation, the first frame."""
    picture = open_picture(data, name)
    try:
        picture.load()
        with suppress(Exception):  # viewers show a picture whose EXIF data is broken, too
            ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except Exception as error:
        raise _broken(name, error) from None


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip and not scale
        levels = np.asarray(picture)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in picture.info:
            grey[levels == picture.info["transparency"]] = 255
        picture = Image.fromarray(grey)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _broken(name: str, error: Exception) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is a broken image file: {str(error)[:200]}")
