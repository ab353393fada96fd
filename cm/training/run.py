"""A training command from start to end: folder, lock, checkpoint, job, loop."""

from contextlib import ExitStack
from dataclasses import replace

from cm import config, dist_util, log, storage
from cm.flags import Flags
from cm.generation.outputs import new_folder
from cm.networks.runtime import precision, tune_process
from cm.planning import presets
from cm.training import logs, memory, resume
from cm.training.job import TrainCommand
from cm.training.lock import holding
from cm.training.monitors import Monitors
from cm.training.resolve import resolve
from cm.training.trainer import Trainer


def train(flags: Flags, task: TrainCommand) -> str:
    """Returns the run's folder. It is made only once the flags have been found good."""
    earlier: list[str] = []
    with ExitStack() as lock:
        with log.copied_to(earlier.append):
            data = flags["data_dir"] and storage.split(flags["data_dir"])[1].partition(".")[0]
            name = flags["preset"] or data or ("demo" if task.has_demo else task.command)
            folder, fresh = dist_util.from_rank0(lambda: resume.choose_folder(flags, name))
            used = not fresh and dist_util.from_rank0(lambda: storage.isdir(folder))
            if used and not flags["dry_run"]:
                dist_util.from_rank0(lambda: lock.enter_context(holding(folder)))
            fallback = presets.FAMILIES.get(task.family, {})
            saved = dist_util.from_rank0(
                lambda: resume.find(flags, folder if used else None, fallback)
            )
            job = resolve(flags, task, folder, saved)
            if job.run.dry_run:
                memory.dry_run(job)
                return folder
            if saved and saved.step >= job.total:
                log.say(
                    f"{saved.folder} is at step {saved.step} already. Raise "
                    "--total_training_steps to go on."
                )
                return saved.folder
            device = dist_util.dev()
            tune_process(job.runtime, device)
            formats, monitors = logs.formats(job.reporting.tensorboard), Monitors(job)
        if fresh:
            folder = dist_util.from_rank0(lambda: new_folder(*storage.split(folder)))
            job = replace(job, out_dir=folder)
        if not used:
            dist_util.from_rank0(lambda: lock.enter_context(holding(folder)))
        dist_util.from_rank0(
            lambda: config.write(storage.join(folder, "config.json"), job.settings, task.command)
        )
        with logs.opened(folder, formats, saved.step if saved else 0, earlier) as run_log:
            log.say(f"run folder: {folder}; precision {precision(job.runtime, device)}")
            if saved:
                log.say(f"resuming from step {saved.step} of {saved.folder}")
            dist_util.from_rank0(lambda: job.dataset.keep_in(folder))
            Trainer(job, run_log, monitors).run()
    return folder
