"""The files that a run writes beside its checkpoints, in a folder that may hold the user's too."""

from cm import config, guard, log, storage
from cm.errors import UserError
from cm.planning.train_plan import TrainPlan
from cm.purposes import Purpose


def begin(folder: str, plan: TrainPlan, formats: list[str], resumed_here: bool) -> None:
    """For rank 0: refuse a folder in which the run would replace something, and write its config.

    The logs of a run that goes on are its own, whatever has happened to them.
    """
    if "tensorboard" in formats and log.printable(folder) != folder:
        raise UserError(f"TensorBoard cannot write to {folder}. Give an --out_dir named in UTF-8.")
    targets = []
    if plan.reporting.eval_interval > 0 and not plan.spec.pool:
        targets += [("best.pt", Purpose.BEST), ("best.json", Purpose.BEST)]
    if not resumed_here:
        targets += [
            (f"progress.{kind}", Purpose.LOG) for kind in ("csv", "json") if kind in formats
        ]
    guard.check((storage.join(folder, name), purpose) for name, purpose in targets)
    if "log" in formats:  # it is only ever added to
        storage.check_plain(storage.join(folder, "log.txt"))
    path = guard.beside(storage.join(folder, "config.json"), Purpose.CONFIG)
    config.write(path, plan.config, plan.command, plan.format_version)
