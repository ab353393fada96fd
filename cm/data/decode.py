"""Any picture file to clean pixels, and those to a given size.

Pixels are [H, W, C] arrays on the scale 0..255: uint8, or float32 where the file had 16 bits.
"""

import math
import warnings
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cm import limits
from cm.errors import Unreadable, UserError, parsing
from cm.flags import Size

Pixels = NDArray[Any]
FIRST_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif")
EXTENSIONS = (*FIRST_EXTENSIONS, ".avif", ".jfif", ".jpe", ".pbm", ".pgm", ".ppm", ".pnm")
UNSUPPORTED = (".heic", ".heif", ".jxl", ".jp2", ".tga", ".exr", ".dcm")
WHOLE = Size(limits.PIXELS, limits.PIXELS)
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_HUGE, _AMPLE = 100_000_000, Size(4096, 4096)
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow refuses twice its own limit, which is less than phones take, and has no other switch.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.PIXELS // 2)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def opened(file: IO[bytes], name: str, at_least: Size | None = None) -> Image.Image:
    """Decode and turn upright.

    A JPEG is decoded at a fraction of its size if that leaves `at_least`. Without `at_least`,
    only a huge one is, which would take gigabytes.
    """
    with parsing(name, "Replace or remove it."):
        try:
            image = Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError as error:
            raise Unreadable(f"{name} has over {limits.PIXELS:,} pixels. Shrink it.") from error
        except Image.UnidentifiedImageError as error:
            raise ValueError("not a picture") from error
        limits.check_picture(name, image.height, image.width)
        if at_least is not None or image.width * image.height > _HUGE:
            image.draft(None, (max(at_least or _AMPLE),) * 2)
        image.load()
        turn = _turn(image)
        return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Not by exif_transpose, which also rewrites the other tags, and fails on a mistyped one."""
    with suppress(Exception):  # damaged EXIF data says nothing, and the pixels are good
        return _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    return None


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
