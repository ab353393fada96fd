"""Any picture file to clean pixels, and those to a given size.

Pixels are [H, W, C] arrays on the scale 0..255: uint8, or float32 where the file had 16 bits.
"""

import io
import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cm.data.options import PIXEL_LIMIT
from cm.errors import UserError, first_line
from cm.flags import Size

Pixels = NDArray[Any]
EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif")
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")
_ORIENTATION = 0x0112

# PIXEL_LIMIT is the guard; Pillow's own would warn just below it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Unreadable(UserError):
    """One bad file, which a run may skip."""


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def opened(data: bytes, name: str, at_least: Size | None = None) -> Image.Image:
    """Decode and turn upright. With `at_least`, a JPEG is decoded at a fraction of its size."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > PIXEL_LIMIT:
            raise Image.DecompressionBombError
        if at_least is not None:
            image.draft(None, (max(at_least),) * 2)
        image.load()
        if image.getexif().get(_ORIENTATION, 1) != 1:
            image = ImageOps.exif_transpose(image)
        return image
    except Image.DecompressionBombError as error:
        raise Unreadable(f"{name} has more than {PIXEL_LIMIT:,} pixels. Shrink it.") from error
    except Exception as error:  # Pillow's decoders raise many types
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "not a picture" if unknown else first_line(error)
        raise Unreadable(f"{name} cannot be read ({cause}). Replace or remove it.") from error


def clean(image: Image.Image, name: str) -> Pixels:
    """Grey or RGB, with transparency laid on white."""
    if image.mode.startswith("I") or image.mode == "F":
        values, top = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise Unreadable(f"{name} has values outside 0..{top}. Save it with 8 or 16 bits.")
        return (values / np.float32(top / 255))[:, :, None]
    indexed, grey = image.mode in ("P", "PA"), image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "L" if grey else "RGB"
    pixels = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    return pixels[:, :, :1] if indexed and is_grey(pixels) else pixels


def is_grey(pixels: Pixels) -> bool:
    return bool((pixels == pixels[:, :, :1]).all())


def with_channels(pixels: Pixels, channels: int, name: str) -> Pixels:
    have = pixels.shape[2]
    if have == channels:
        return pixels
    if (have, channels) == (1, 3):
        return pixels.repeat(3, axis=2)
    if (have, channels) == (3, 1):
        grey = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)
        return grey.round().astype(np.uint8) if pixels.dtype == np.uint8 else grey
    raise UserError(f"{name} has {have} channel(s), but {channels} are needed. Convert it.")


def resize(pixels: Pixels, size: Size, method: Image.Resampling) -> Pixels:
    if pixels.shape[:2] == size:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], method))
    planes = [Image.fromarray(np.ascontiguousarray(p)) for p in pixels.transpose(2, 0, 1)]
    return np.stack([np.asarray(plane.resize(size[::-1], method)) for plane in planes], axis=2)


def fit(pixels: Pixels, size: Size, draws: NDArray[np.float64] | None = None) -> Pixels:
    """Scale to cover `size`, then crop, as OpenAI's programs do.

    The crop is central; three `draws` in (0, 1) choose a zoom and a place instead.
    """
    short = min(size)
    zoom = 1 if draws is None else int(draws[0] * (math.ceil(short / 0.8) - short + 1)) / short + 1
    while pixels.shape[0] >= 2 * size.height * zoom and pixels.shape[1] >= 2 * size.width * zoom:
        pixels = resize(pixels, Size(*(n // 2 for n in pixels.shape[:2])), Image.Resampling.BOX)
    height, width = pixels.shape[:2]
    scale = zoom * max(size.height / height, size.width / width)
    pixels = resize(
        pixels, Size(round(height * scale), round(width * scale)), Image.Resampling.BICUBIC
    )
    spare = np.subtract(pixels.shape[:2], size)
    top, left = spare // 2 if draws is None else (draws[1:3] * (spare + 1)).astype(int)
    pixels = pixels[top : top + size.height, left : left + size.width]
    return pixels if pixels.dtype == np.uint8 else pixels.clip(0, 255)


def signed(pixels: Pixels) -> NDArray[np.float32]:
    """[..., H, W, C] pixels as [..., C, H, W] in [-1, 1]."""
    return np.moveaxis(pixels.astype(np.float32) / np.float32(127.5) - 1, -1, -3)
