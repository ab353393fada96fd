"""A run goes on with the files, classes and pixels that it began with.

The first release read data in a simpler way. Its runs are known by a fingerprint without a version.
"""

_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif")
_VERSION = "v2"


def is_its(fingerprint: str) -> bool:
    return bool(fingerprint) and _VERSION not in fingerprint.split("-")


def versioned(fingerprint: str, as_released: bool) -> str:
    return fingerprint if as_released else f"{fingerprint}-{_VERSION}"


def is_image(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)
