"""--budget: what it may say, which flags it excludes, and the length of run that spends it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cm.errors import UserError
from cm.planning.settings import CONFIG, Settings

FEWEST_STEPS = 20
_FEWEST_FLOPS = 1e6  # a smaller number is a time without its unit
_LENGTHS = ("total_training_steps", "lr_anneal_steps", "num_train_epochs")
_UNITS = {
    "d(?:ays?)?": 86400,
    "h(?:ours?)?": 3600,
    "m(?:in(?:utes?)?)?": 60,
    "s(?:ec(?:onds?)?)?": 1,
}
_TIME = re.compile("".join(rf"(?:(\d+(?:\.\d*)?|\.\d+) *{unit} *)?" for unit in _UNITS))


@dataclass(frozen=True)
class Budget:
    """`amount` is in seconds if `is_time`, and else in FLOPs. `text` is as the user gave it."""

    amount: float
    is_time: bool
    text: str = field(compare=False)


def parse(text: str) -> Budget:
    text = text.strip()
    if match := _TIME.fullmatch(text.lower()):
        amount = sum(
            float(n or 0) * s for n, s in zip(match.groups(), _UNITS.values(), strict=True)
        )
    else:
        try:
            amount = float(text)
        except ValueError:
            amount = math.nan
    if not (0 if match else _FEWEST_FLOPS) < amount < math.inf:
        raise UserError(
            "--budget takes a time with its unit, such as 20m or 1h30m, or FLOPs, such as 1e14, "
            f"not {text[:200]!r}."
        )
    return Budget(amount, bool(match), text)


def with_one_length(typed: Settings) -> Settings:
    """A budget or a length, and not both. The command line's beats a config file's."""
    for name in _LENGTHS:
        is_given = name in typed.given and (typed[name] or name == "total_training_steps")
        if typed["budget"] and is_given:
            if typed.origin(name) == typed.origin("budget"):
                raise UserError(f"--budget and --{name} both set the run's length. Drop one.")
            typed = typed.without(name if typed.origin(name) == CONFIG else "budget")
    return typed


def check_resumed(budget: Budget, folder: str, record: Mapping[str, Any]) -> None:
    """A run under way has its network and its length, so only its own budget describes it."""
    before = record.get("budget", "")
    if not before or parse(before) != budget:
        began = f"with --budget {before}" if before else "without --budget"
        raise UserError(
            f"{folder} holds a run that began {began}. Drop --budget {budget.text} to go on, with "
            "--total_training_steps for another length, or start a new run from its weights with "
            "--init_from and another --out_dir."
        )


def trial_length(typed: Settings) -> int:
    """Steps enough for every stage, also beside the lengths of stages that the user gave."""
    given = (v for name, v in typed.given.items() if name.endswith("_steps") and isinstance(v, int))
    return 10_000 + 10 * sum(given)


def fit_length(share: Callable[[int], float | None], guess: int, budget: Budget) -> int:
    """The steps whose `share` of the budget is nearest to 1.

    `share` grows with the steps, and is None where they are too few for the stages.
    """
    shares: dict[int, float] = {}
    low, high, steps = FEWEST_STEPS - 1, math.inf, max(guess, FEWEST_STEPS)
    while high - low > 1:
        if (spent := share(steps)) is None:
            low, steps = steps, 2 * steps
        else:
            shares[steps] = spent
            low, high = (steps, high) if spent <= 1 else (low, steps)
            steps = round(steps / spent)
        if high < math.inf and (len(shares) > 3 or steps > high):  # proportion gains no more
            steps = int(low + high) // 2
        steps = int(min(max(steps, low + 1), high - 1))
    if low not in shares:
        if low >= FEWEST_STEPS:
            raise UserError(
                f"--budget {budget.text} leaves nothing for the last stage. Raise it, or lower "
                "--pretrain_steps and the other stages' lengths."
            )
        raise UserError(
            f"--budget {budget.text} is too little for {FEWEST_STEPS} steps, which would take "
            f"about {spell(shares[FEWEST_STEPS] * budget.amount, budget.is_time)}. Raise it, or "
            "lower --global_batch_size or --image_size."
        )
    return min((low, int(high)), key=lambda steps: abs(shares.get(steps, math.inf) - 1))


def spell(amount: float, is_time: bool) -> str:
    """As --budget takes it."""
    if not is_time:
        return f"{amount:.3g}".replace("e+", "e")
    if amount < 120:
        return f"{math.ceil(amount)}s"
    hours, minutes = divmod(round(amount / 60), 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m"
