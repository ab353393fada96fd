"""A subject's pictures interleaved with a prior's (Ruiz et al. 2023, eq. 2)."""

from cm import guard, storage
from cm.data.dataset import Dataset, Draws, Example, shuffled
from cm.purposes import Purpose

PRIOR = "prior.npz"


class Subject(Dataset):
    """Even positions hold the subject and odd ones the prior, so every batch has both."""

    def __init__(
        self, subject: Dataset, prior: Dataset | None, prior_weight: float, drawn: str = ""
    ) -> None:
        """`drawn` is the prior's file, if the model drew it."""
        self._drawn = drawn
        self._subject, self._prior, self._weight = subject, prior, prior_weight
        self.traits = subject.traits
        self.fingerprint = subject.fingerprint + (f"-{prior.fingerprint}" if prior else "")
        self.summary = f"{len(subject)} pictures of the subject, {len(prior or ())} of the prior"

    def __len__(self) -> int:
        return len(self._subject) + len(self._prior or ())

    def keep_in(self, folder: str) -> None:
        if self._drawn and self._drawn != storage.join(folder, PRIOR):
            guard.check([(storage.join(folder, PRIOR), Purpose.PRIOR)])
            storage.copy(self._drawn, storage.join(folder, PRIOR))

    def indices(self, seed: int, positions: range) -> list[int]:
        count = len(self._subject)
        if self._prior is None:
            return shuffled(seed, count, positions)
        parts = ((0, count), (count, len(self._prior)))
        return [
            parts[p % 2][0] + shuffled(seed, parts[p % 2][1], range(p // 2, p // 2 + 1))[0]
            for p in positions
        ]

    def example(self, index: int, draws: Draws) -> Example:
        if self._prior is None or index < len(self._subject):
            return self._subject.example(index, draws)
        return self._prior.example(index - len(self._subject), draws)._replace(weight=self._weight)
