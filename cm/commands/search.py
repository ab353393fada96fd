"""The ternary_search command (Song et al. 2023, section 3)."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from cm import dist_util, guard, log, storage
from cm.checkpoints import loading
from cm.commands import models
from cm.diffusion import plans
from cm.diffusion.guidance import Guided
from cm.diffusion.options import Solver
from cm.errors import UserError
from cm.flags import as_line, flags_of, spell
from cm.generation import conditions, outputs
from cm.generation.draw import labels_for
from cm.generation.options import Output, Sampling, Search
from cm.generation.over_ranks import batch_for
from cm.generation.scoring import Scorer
from cm.metrics.options import Features
from cm.metrics.sets import ImageSet
from cm.networks.options import Runtime
from cm.planning.settings import Settings
from cm.planning.usage import Usage, of_features
from cm.purposes import Purpose


def minimum(cost: Callable[[int], float], left: int, right: int) -> int:
    """The best of left..right, if the cost falls and then rises. Each point is tried once."""
    cost = cache(cost)
    while right - left >= 3:
        first, second = int(left + (right - left) / 3), int(right - (right - left) / 3)
        left, right = (left, second) if cost(first) < cost(second) else (first, right)
    return min(range(left, right + 1), key=cost)


def run(settings: Settings) -> None:
    options, sampling, output = (
        settings.build(Search),
        settings.build(Sampling),
        settings.build(Output),
    )
    if not options.ref_batch:
        raise UserError("Give real images or their statistics as --ref_batch.")
    settings = settings.then("command", {"steps": plans.OPENAI_STEPS})
    solver = Solver("multistep", settings["steps"], clip_denoised=settings["clip_denoised"])
    end = options.end or (settings["steps"] - 1,)
    if not options.begin or end[0] - options.begin[-1] < 2 or end[-1] != settings["steps"] - 1:
        raise UserError(
            f"--begin and --end must leave room between them, and --end must finish at "
            f"{settings['steps'] - 1}, the last of --steps."
        )
    found = models.named(settings, fallback={"training_mode": "consistency_distillation"})
    if found.spec.kind != "consistency" or found.spec.cond_channels:
        raise UserError(
            f"{found.path} is not a consistency model of images. Give another --model_path."
        )
    unread = {*flags_of(Solver), "save_png", "base_samples", "condition", "sigma_mid"} - {
        "steps",
        "clip_denoised",
    }
    usage = Usage((Search, Sampling, Output, Solver)) | of_features(settings.build(Features))
    usage = usage.without(unread, "on the search, which always samples with multistep")
    models.report(settings, found.spec, usage)
    guided = Guided(loading.for_inference(found, settings.build(Runtime)))
    count = max(2, sampling.num_samples or 10000)
    batch_size = batch_for(found.spec, dist_util.dev(), output.batch_size, count)
    score = Scorer(
        ImageSet(options.ref_batch, "--ref_batch"), settings.build(Features), found.spec, batch_size
    )
    folder = outputs.choose_folder(output.out_dir, found.path, "search")
    path = storage.join(folder, "multistep.json")
    dist_util.from_rank0(lambda: guard.check([(path, Purpose.SEARCH)]))

    labels = labels_for(found.spec, sampling.label, sampling.seed, range(count))
    cond = conditions.asked(guided.model, labels, sampling.vector)

    def cost(point: int) -> float:
        plan = plans.plan(found.spec, replace(solver, ts=(*options.begin, point, *end)))
        value = score(guided, plan, sampling.seed, count, cond.in_turn)
        log.say(f"ts {spell(plan.solver.ts)}: fd {value:.4g}")
        return value

    best = minimum(cost, options.begin[-1] + 1, end[0] - 1)
    result = {
        "sampler": "multistep",
        "steps": solver.steps,
        "ts": spell((*options.begin, best, *end)),
    }
    text = json.dumps({"format_version": 1, **result}, indent=2)
    dist_util.from_rank0(lambda: storage.write(path, text.encode()))
    log.say(f"ternary_search_results: {best}")
    log.say(f"sample with {as_line(result)}, or with --config {path}")
