"""The training loop. It knows stages and objectives, and no method."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from cm import dist_util, log, storage
from cm.data.dataset import Batch
from cm.data.decode import Unreadable
from cm.data.loader import Loader, share
from cm.diffusion.model import Model
from cm.errors import UserError
from cm.methods.base import Stage
from cm.ranks.spawn import STOP_SIGNALS
from cm.training import build, checkpointing, memory
from cm.training.job import Job
from cm.training.learner import Learner
from cm.training.logs import RunLog
from cm.training.monitors import Monitors
from cm.training.progress import Progress

_SUSPECT = 3  # skipped updates in a row, from which the weights may be the cause


class Trainer:
    """`step` counts the updates so far, and `seen` the positions of the data stream."""

    def __init__(self, job: Job, run_log: RunLog, monitors: Monitors) -> None:
        self.job, self._log, self._monitors = job, run_log, monitors
        self.device, saved = dist_util.dev(), job.saved
        self.step = saved.step if saved else 0
        self.seen = saved.record.get("seen", saved.step * job.run.global_batch_size) if saved else 0
        here = saved is not None and saved.folder == job.out_dir
        self._saver = checkpointing.Saver(
            job.out_dir, job.reporting.keep_checkpoints, self.step if here else None
        )
        self._progress = Progress(job, self.step, self.seen)
        self._saved_step, self._saved_time = self.step, time.monotonic()
        self._signalled = False

    def run(self) -> None:
        job = self.job
        dropout, skip = job.spec.label_dropout * (not job.spec.pool), job.flags["skip_unreadable"]
        with (
            closing(Loader(job.dataset, job.run.seed, self.device, dropout, skip)) as loader,
            self._catching_signals(),
        ):
            try:
                finished = self._stages(loader)
            except BaseException:
                self._saver.finish()  # a checkpoint that is on its way is still a good one
                raise
            self._saver.wait()
            dist_util.all_gather(None)  # a launcher may kill rank 0 once another rank exits
        if finished:
            log.say(
                f"finished at step {self.step}; {self._progress.summary(self.seen)}. The run is "
                f"in {job.out_dir}"
            )
        else:
            log.say(
                f"stopped at step {self.step}. To go on, run the same command with --out_dir "
                f"{job.out_dir}"
            )

    def _stages(self, loader: Loader) -> bool:
        job, start = self.job, 0
        model = build.first_model(job, self.device)
        log.say(f"network: {sum(p.numel() for p in model.parameters()):,} parameters")
        named = {**job.helpers, **(job.saved.helpers if job.saved else {})}
        helpers = {role: build.helper(job, found, self.device) for role, found in named.items()}
        for stage in job.stages:
            if self.step < start + stage.steps:
                if self.step == start > 0:
                    helpers = {r: m for r, m in helpers.items() if r in ("guide", *stage.inherits)}
                learner = self.learner(stage, start, model, helpers)
                helpers = {r: m for r, m in helpers.items() if r == "guide"}
                helpers |= checkpointing.models_of(learner)
                while self.step < start + stage.steps:
                    if not self.advance(learner, start, loader):
                        return False
                del learner  # its optimiser and averages must go before the next ones come
            start += stage.steps
        return True

    def learner(self, stage: Stage, start: int, model: Model, helpers: dict[str, Model]) -> Learner:
        job, ranks = self.job, dist_util.world_size()
        microbatch = memory.microbatch(job, stage, ranks)
        log.say(f"stage {stage.name}: {build.batch_line(job.batch(stage), ranks, microbatch)}")
        model.zero_grad()
        objective = build.objective(job, stage, model, helpers, self.device)
        learner = Learner(job, stage, objective, microbatch)
        if job.saved and (self.step > start or not self.step):
            checkpointing.restore(learner, job.saved)
        return learner

    def advance(self, learner: Learner, start: int, loader: Loader) -> bool:
        """One whole step of the stage that began at `start`; false if the run must stop."""
        reporting, size = self.job.reporting, self.job.batch(learner.stage)
        mine = share(size, dist_util.rank(), dist_util.world_size())
        positions = range(self.seen + mine.start, self.seen + mine.stop)
        batch = self._next(loader, positions, size, learner, start)
        if batch is None:
            return False
        learner.update(batch, positions, self.seen, self.step - start, self._progress.meter)
        self.step, self.seen = self.step + 1, self.seen + size
        last = self.step == start + learner.stage.steps
        logs = last or self.step % reporting.log_interval == 0
        if logs or self.device.type == "cpu":
            self._check_finite(learner, self.job.optimization.max_nonfinite_steps)
        saves = reporting.save_interval > 0 and self.step % reporting.save_interval == 0
        if last or saves:
            self._save(learner, start, must=last)
        extra = self._monitors.after(learner, self.step, last, self._log)
        if logs or extra is not None:
            self._log.row(self._progress.row(learner, start, self.step, self.seen) | (extra or {}))
        return not (saves and os.environ.get("DIFFUSION_TRAINING_TEST"))

    def _next(
        self, loader: Loader, positions: range, size: int, learner: Learner, start: int
    ) -> Batch | None:
        """The next batch, or None to stop. The ranks agree on the host, so that no GPU waits."""
        self._saver.check()
        batch, fault = None, None
        try:
            batch = loader.get(positions or range(positions.start, positions.start + 1), size)
        except Unreadable as error:
            fault = error
        overdue = 0 < 60 * self.job.reporting.save_minutes < time.monotonic() - self._saved_time
        votes = torch.tensor(
            [self._signalled, fault is not None, overdue and dist_util.rank() == 0],
            dtype=torch.int32,
        )
        stop, broken, overdue = dist_util.total(votes).tolist()
        if (stop or broken or overdue) and self.step > self._saved_step:
            self._save(learner, start, must=bool(stop or broken))
        if broken:
            self._saver.wait()
            first = next(filter(None, dist_util.all_gather(str(fault or ""))))
            kept = (
                f" The run is saved at step {self.step}, in {self.job.out_dir}."
                if self.step
                else ""
            )
            raise UserError(first + kept)
        return None if stop else batch

    def _check_finite(self, learner: Learner, limit: int) -> None:
        if (skipped := int(learner.skipped)) >= limit:
            self._saver.wait()
            cause = f"The last {skipped} update(s) up to step {self.step} were not finite"
            raise dist_util.from_rank0(lambda: [self._saver.diverged(cause)])[0]

    def _save(self, learner: Learner, start: int, must: bool) -> None:
        """Weights that keep giving non-finite gradients are not saved, though they are finite."""
        limit = min(_SUSPECT, self.step - start)
        if must:
            self._check_finite(learner, limit)
        elif int(learner.skipped) >= limit:
            log.warn(f"not saving step {self.step}, because the last updates were not finite.")
            return
        job = self.job
        origin = job.run.resume_checkpoint and storage.absolute(job.run.resume_checkpoint)
        record = {
            "command": job.task.command,
            "family": job.family,
            "flags": job.settings,
            "data": job.dataset.fingerprint,
            "seen": self.seen,
            "stage": learner.stage.name,
            "stage_start": start,
            "origin": origin or (job.saved.record.get("origin") if job.saved else ""),
        }
        self._saver.save(learner, self.step, record)
        self._saved_step, self._saved_time = self.step, time.monotonic()
        self._log.upload()

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self._signalled = True

        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in STOP_SIGNALS if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
