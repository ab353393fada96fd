"""A training command from start to end: folder, lock, look, plan, loop."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import torch

from cm import dist_util, log, storage
from cm.data.images import statistics
from cm.diffusion.model import NetworkFactory
from cm.errors import UserError
from cm.generation.outputs import new_folder
from cm.lock import holding
from cm.methods import table as methods
from cm.networks import cards
from cm.networks.runtime import planned_device, precision, tune_process
from cm.planning import presets, train_plan
from cm.planning.budget import with_one_length
from cm.planning.facts import TrainCommand
from cm.planning.precedence import SIZING
from cm.planning.settings import Settings
from cm.planning.train_plan import TrainPlan
from cm.training import budget, exports, logs, look, memory, next_step, own_files, resume, room
from cm.training.materials import Materials, OpenData, Start
from cm.training.monitors import Monitors
from cm.training.trainer import Trainer


def train(
    typed: Settings,
    command: TrainCommand,
    open_data: OpenData,
    network: NetworkFactory | None = None,
) -> str:
    """Returns the run's folder. It is made only once the flags have been found good."""
    earlier: list[str] = []
    with ExitStack() as lock, cards.assuming(typed["dry_run_gpu"]):
        with log.copied_to(earlier.append):
            folder, fresh = dist_util.from_rank0(lambda: resume.choose_folder(typed, command))
            used = not fresh and dist_util.from_rank0(lambda: storage.isdir(folder))
            if used and not typed["dry_run"]:
                dist_util.from_rank0(lambda: lock.enter_context(holding(folder)))
            plan, materials, start = prepare(
                typed, command, open_data, network, folder if used else None
            )
            if plan.run.dry_run:
                memory.dry_run(plan, materials)
                if cards.assumed:
                    budget.report_times(plan, materials)
                return folder
            if start.saved and start.saved.step >= plan.total:
                log.say(
                    f"{start.saved.folder} is at step {start.saved.step} already. Raise "
                    "--total_training_steps to go on."
                )
                if start.saved.folder == folder:  # a job may have been killed while it exported
                    dist_util.from_rank0(lambda: exports.write(folder, plan))
                return start.saved.folder
            device = dist_util.dev()
            tune_process(plan.runtime, device)
            formats, monitors = logs.formats(plan.reporting), Monitors(plan, materials)
            materials.data.rest_encoders()
            if device.type == "cuda":  # by now it holds any feature network, and live encoders
                materials = replace(materials, resident=torch.cuda.memory_allocated(device))
        if fresh:
            folder = dist_util.from_rank0(lambda: new_folder(*storage.split(folder)))
        if not used:
            dist_util.from_rank0(lambda: lock.enter_context(holding(folder)))
        here = start.saved is not None and start.saved.folder == folder
        step = start.saved.step if start.saved else 0
        with log.copied_to(earlier.append):
            dist_util.from_rank0(lambda: own_files.begin(folder, plan, formats, step, here))
        with logs.opened(folder, formats, step, earlier, plan.config) as run_log:
            log.say(f"run folder: {folder}; precision {precision(plan.runtime, device)}")
            if start.saved:
                log.say(f"resuming from step {step} of {start.saved.folder}")
            dist_util.from_rank0(lambda: materials.data.dataset.keep_in(folder))
            finished = Trainer(plan, materials, start, run_log, monitors).run()
            dist_util.from_rank0(lambda: exports.write(folder, plan))
            if finished:
                log.say(f"to sample it: {next_step.sampling_line(command, plan, folder)}")
    return folder


def prepare(
    typed: Settings,
    command: TrainCommand,
    open_data: OpenData,
    network: NetworkFactory | None,
    folder: str | None,
) -> tuple[TrainPlan, Materials, Start]:
    """Look and plan, and tell the user what came of it. `folder` may hold the run already."""
    began, typed = log.state.began or time.monotonic(), with_one_length(typed)
    fallback = presets.FAMILIES.get(command.family, {})
    saved = resume.find(typed, folder, fallback)
    allowed = budget.of_new_run(typed, saved)
    flops = budget.nominal_flops(allowed, typed)
    facts, data, start = look.look(typed, command, open_data, saved, flops)
    bare = Materials(data, data.dataset, [], network)

    def replan(budgeted: Mapping[str, int]) -> TrainPlan:
        return _in_one_precision(train_plan.plan(typed, command, replace(facts, budgeted=budgeted)))

    spending = budget.Spending(allowed, typed, command, facts, bare) if allowed else None
    is_timed = allowed is not None and allowed.is_time
    if spending and not is_timed:  # before free memory has any say
        spending.count(replan)
    facts = replace(facts, budgeted=spending.chosen if spending else {})
    plan = replan(facts.budgeted)
    if plan.has_default_mode and not plan.run.dry_run and not room.holds_last_stage(plan, bare):
        raise UserError(
            f"The last stage of {plan.config['training_mode']} would not fit in memory. Make room "
            "with --microbatch auto, --low_memory True or --shard_model True, or give "
            f"--training_mode {methods.PLAIN}."
        )
    if plan.spec.base_model and not saved:
        # The savings of memory that one picture a pass needs, the least harmful first.
        for saving in ("use_checkpoint", "half_moments"):
            if saving not in typed and not room.holds_one_picture(plan, bare):
                typed = typed.then(SIZING, {saving: True})
                plan = replan(facts.budgeted)
    if not is_timed:
        _announce(plan, spending)
    reads = (plan.total - (saved.step if saved else 0)) * plan.run.global_batch_size
    materials = _ready(plan, bare, spending.images if spending and is_timed else reads)
    if spending and is_timed:  # the steps are timed on the data as training will read it
        if plan.run.dry_run:
            plan = spending.count(replan)
        else:
            plan = spending.measure(replan, materials, start, began)
        _announce(plan, spending)
    return plan, materials, start


def _announce(plan: TrainPlan, spending: budget.Spending | None) -> None:
    for text in plan.remarks:
        log.say(text)
    if spending:
        spending.report(plan)
    for text in plan.notices:
        log.notice(text)
    for text in plan.warnings:
        log.warn(text)


def _ready(plan: TrainPlan, bare: Materials, reads: int) -> Materials:
    """Check the data against the plan, and cache and encode it for so many `reads`."""
    data, finished = bare.data, reads <= 0
    if not (plan.run.dry_run or finished):
        room.check(plan, bare)
        data = data.draw(plan.runtime, bare.network) if data.draw else data
        look.cache_pictures(data, plan, reads)
    means, std = statistics(data.dataset)
    if plan.spec.text_encoder:
        for dataset in filter(None, (data.dataset, data.validation)):
            look.check_texts(dataset, plan)
        if not (plan.run.dry_run or finished):
            data = look.with_texts(data, plan)
    pictures = data.dataset
    means = [] if pictures.is_latent else means
    if plan.spec.vae and not (plan.run.dry_run or finished):
        data = look.encoded(data, plan)
        look.compare_contrast(statistics(data.dataset)[1], plan)
    elif not (plan.spec.vae or data.draw):
        look.compare_contrast(std, plan)
    return Materials(data, pictures, means, bare.network)


def _in_one_precision(plan: TrainPlan) -> TrainPlan:
    """Otherwise a sample's loss would depend on the rank that it falls to."""
    chosen = set(dist_util.all_gather(precision(plan.runtime, planned_device(dist_util.dev()))))
    if len(chosen) == 1:
        return plan
    shared = "fp32" if "fp32" in chosen else "fp16"  # a GPU that has bf16 has fp16 too
    log.notice(f"the ranks' devices differ in their fastest precision, so all use {shared}.")
    return replace(plan, runtime=replace(plan.runtime, precision=shared, use_fp16=None))
