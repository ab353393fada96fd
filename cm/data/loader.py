"""Makes each batch in threads, ahead of the step that needs it."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from cm import dist_util, log, rng
from cm.data.dataset import DRAWS, Batch, Dataset, Draws, Example, stacked
from cm.data.decode import Unreadable

_AHEAD = 2


def share(count: int, rank: int, ranks: int) -> range:
    """A rank's slice of `count` items; the first ranks get the odd ones."""
    each, odd = divmod(count, ranks)
    start = rank * each + min(rank, odd)
    return range(start, start + each + (rank < odd))


class Loader:
    """Threads, not processes: Pillow releases the GIL, and there is no fork to spoil or signal."""

    def __init__(
        self,
        dataset: Dataset,
        seed: int,
        device: torch.device,
        label_dropout: float = 0.0,
        skip_unreadable: bool = False,
    ) -> None:
        self._dataset, self._seed, self._device = dataset, seed, device
        self._label_dropout, self._skip = label_dropout, skip_unreadable
        self._threads = dist_util.reader_threads()
        self._readers = ThreadPoolExecutor(self._threads, "cm-read")
        self._batcher = ThreadPoolExecutor(1, "cm-batch")
        self._pending: dict[range, Future[Batch]] = {}

    def get(self, positions: range, stride: int = 0) -> Batch:
        """The batch at `positions`. Those `stride` and twice `stride` further on are started."""
        wanted = [
            range(positions.start + i * stride, positions.stop + i * stride)
            for i in range(_AHEAD + 1)
        ]
        self._pending = {
            key: self._pending.get(key) or self._batcher.submit(self._make, key)
            for key in dict.fromkeys(wanted)
        }
        host = self._pending.pop(positions).result()
        return host.map(lambda tensor: tensor.to(self._device, non_blocking=True))

    def close(self) -> None:
        self._batcher.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)

    def _make(self, positions: range) -> Batch:
        indices = self._dataset.indices(self._seed, positions)
        draws = np.stack(
            [rng.host_uniform(self._seed, f"augment {i}", positions) for i in range(DRAWS)], 1
        )

        def read(rows: range) -> list[Example]:
            return [self._example(indices[row], draws[row]) for row in rows]

        chunks = [share(len(indices), thread, self._threads) for thread in range(self._threads)]
        examples = [example for chunk in self._readers.map(read, chunks) for example in chunk]
        hidden = rng.host_uniform(self._seed, "label dropout", positions) < self._label_dropout
        batch = stacked(examples, labelled=bool(self._dataset.traits["num_classes"]))
        cond = batch.cond.hidden(torch.from_numpy(hidden))
        return Batch.of(batch.x, cond, batch.weight).map(self._pinned)

    def _pinned(self, tensor: Tensor) -> Tensor:
        if self._device.type != "cuda":
            return tensor
        with torch.cuda.device(self._device):  # a new thread would pin through GPU 0
            return tensor.pin_memory()

    def _example(self, index: int, draws: Draws) -> Example:
        """The next readable picture stands in for a skipped one, on every rank alike."""
        count = len(self._dataset)
        for offset in range(count):
            try:
                return self._dataset.example((index + offset) % count, draws)
            except Unreadable as error:
                if not self._skip:
                    raise Unreadable(f"{error} --skip_unreadable True skips such files.") from error
                log.warn(f"skipping: {error}", every_rank=True)
        raise Unreadable("None of the pictures can be read. Check the data.")
