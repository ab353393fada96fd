"""Pictures with captions, framed as the trainers of Stable Diffusion frame them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from cm import rng
from cm.data import decode
from cm.data.captions import Captions
from cm.data.containers.base import Source
from cm.data.dataset import Cache, Draws, Examples, Indices, seeds_of
from cm.data.decode import Pixels
from cm.data.images import Images, Survey
from cm.data.options import Captioning, Data
from cm.flags import Size


class Captioned(Images):
    """Only the source's pictures in `rows` are used. `tells_sizes` adds XL's size condition."""

    def __init__(
        self,
        source: Source,
        data: Data,
        size: Size,
        seen: Survey,
        options: Captioning,
        captions: Captions,
        rows: Sequence[int],
        tells_sizes: bool = False,
    ) -> None:
        self._of_rows = [captions[row] for row in rows]
        super().__init__(source, data, size, seen, None)
        self._rows, self._uncropped = rows, Cache()
        self._framing, self.flip_share = options.framing, options.flip_p
        self.captions = list(dict.fromkeys(one for some in self._of_rows for one in some))
        self._mark = hashlib.sha256(json.dumps([*rows, self._of_rows]).encode()).hexdigest()[:16]
        self.fingerprint += f"-{self._mark}"
        fits = seen.uniform and self._covering(seen.size) == size
        self.is_cropped_anew = data.random_crop or (options.framing == "random" and not fits)
        self._first_sizes: dict[int, Size] = {}
        if tells_sizes:
            self.probe = replace(self.probe, extra={"sizes": torch.zeros(1, 6)})
        self.summary = (
            f"{len(rows)} images from {source.path}, at {size.height}x{size.width}; "
            f"{len(self.captions)} caption(s), such as {self.captions[0][:80]!r}"
        )

    def __len__(self) -> int:
        return len(self._of_rows)

    def labels_in_words(self) -> str:
        return "captions"

    def examples(self, indices: Indices, draws: Draws, with_x: bool = True) -> Examples:
        choices = zip((self._of_rows[i] for i in indices.tolist()), seeds_of(draws), strict=True)
        captions = [some[rng.derive(seed, "caption") % len(some)] for some, seed in choices]
        extra = {}
        if "sizes" in self.probe.extra:
            extra["sizes"] = np.array(list(map(self._sizes, indices.tolist(), draws)), np.float32)
        examples = super().examples(indices, draws, with_x)
        return examples._replace(extra=extra, captions=np.array(captions, object))

    def cache_key(self) -> str:
        return (key := super().cache_key()) and f"{key}-{self._framing}-{self._mark}"

    def _sizes(self, index: int, draws: Draws) -> list[int]:
        if (row := self._rows[index]) not in self._first_sizes:
            self._first_sizes[row] = self.source.size(row)
        first = self._first_sizes[row]
        return [*first, *self._corner(self._covering(first), draws), *self.size]

    def _fitted(self, row: int, draws: Draws | None) -> Pixels:
        if self.data.random_crop:
            return super()._fitted(row, draws)
        if self.is_cropped_anew:
            pixels = self._uncropped.get(row, lambda: self._scaled(row).copy())
        else:
            pixels = self._scaled(row)
        top, left = self._corner(Size(*pixels.shape[:2]), draws)
        return pixels[top : top + self.size.height, left : left + self.size.width]

    def _covering(self, size: Size) -> Size:
        """What a picture of this size is scaled to, before it is cropped."""
        if self._framing == "squash":
            return self.size
        scale = max(self.size.height / size.height, self.size.width / size.width)
        return Size(round(size.height * scale), round(size.width * scale))

    def _scaled(self, row: int) -> Pixels:
        pixels = self.source.read(row, self.size)
        scaled = self._covering(Size(*pixels.shape[:2]))
        return self._in_channels(row, decode.resize(pixels, scaled, Image.Resampling.BICUBIC)).clip(
            0, 255
        )

    def _corner(self, scaled: Size, draws: Draws | None) -> list[int]:
        spare = np.subtract(scaled, self.size)
        if draws is None or not self.is_cropped_anew:
            return (spare // 2).tolist()
        return np.minimum(draws[1:3] * (spare + 1), spare).astype(int).tolist()
