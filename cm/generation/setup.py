"""From flags to a guided model and a sampler, for every command that samples."""

from dataclasses import replace

from cm import log
from cm.checkpoints import loading, stated_flags
from cm.checkpoints.options import CLASSIFIER_NAMES, ClassifierSource
from cm.checkpoints.weights import Weights
from cm.diffusion import guidance, plans
from cm.diffusion.guidance import Guided
from cm.diffusion.model import Model
from cm.diffusion.options import Guidance, Solver, Spec
from cm.diffusion.samplers import Plan
from cm.errors import UserError
from cm.flags import Flags, flags_of
from cm.networks.options import Runtime

_SHARED_WITH_CLASSIFIER = ("image_size", "diffusion_steps", "noise_schedule", "rescale_timesteps")


def plan_for(flags: Flags, spec: Spec, bare: bool = False) -> Plan:
    """OpenAI's files keep their programs' slow defaults."""
    if bare and spec.kind == "diffusion" and not flags["use_ddim"] and not flags["ts"]:
        flags.suggest({"sampler": "ddpm" if spec.discrete else "heun"})
    if bare and not spec.discrete and flags["sampler"] not in ("auto", "multistep", "onestep"):
        flags.suggest({"steps": plans.OPENAI_STEPS})
    solver = flags.build(Solver)
    plan = plans.plan(spec, solver)
    flags.notice_unread(Solver, [plan.sampler], f"with the {plan.sampler} sampler")
    if plan.sampler == "onestep" and solver.steps != 1:
        flags.without_effect(["steps"], "with the onestep sampler")
    if plan.sampler != "multistep" or solver.ts:
        flags.without_effect(
            ["sigma_mid"], "unless --steps alone asks a consistency model for more calls"
        )
    if plan.sampler == "multistep" and solver.ts:
        steps = solver.steps or plans.OPENAI_STEPS
        if solver.ts[0] or solver.ts[-1] != steps - 1:  # it would start or end at the wrong noise
            raise UserError(plans.bad_indices(solver.ts, steps))
    if (plan.sampler in ("onestep", "multistep")) != (spec.kind == "consistency"):
        log.warn(
            f"the {plan.sampler} sampler does not suit a {spec.kind} model; expect poor samples."
        )
    return plan


def guided(flags: Flags, model: Model, runtime: Runtime) -> Guided:
    """The model with the guide and the classifier that the flags name."""
    options, spec = flags.build(Guidance), model.spec
    guide = None
    if options.guide_model_path:
        shared = stated_flags.parsed({"image_size": spec.image_size})
        guide = loading.load(
            options.guide_model_path, {}, fallback=stated_flags.parsed(flags.given) | shared
        )
    guidance.check(spec, options, guide.spec if guide else None)
    classifier = _classifier(flags, spec)
    if classifier is None and options.guidance_scale == 1:
        flags.without_effect(["guidance_interval"], "without guidance")
    half = flags["classifier_use_fp16"]
    its_runtime = runtime if half is None else replace(runtime, use_fp16=half, precision="auto")
    return Guided(
        model,
        options,
        loading.for_inference(guide, runtime) if guide else None,
        loading.for_inference(classifier, its_runtime) if classifier else None,
        flags["classifier_scale"],
    )


def _classifier(flags: Flags, spec: Spec) -> Weights | None:
    if not flags["classifier_path"]:
        flags.without_effect(flags_of(ClassifierSource), "without --classifier_path")
        return None
    stated = {
        CLASSIFIER_NAMES.get(n, n): flags[n] for n in flags_of(ClassifierSource) if n in flags
    }
    shared = {name: getattr(spec, name) for name in _SHARED_WITH_CLASSIFIER}
    found = loading.load(flags["classifier_path"], stated_flags.parsed(stated), fallback=shared)
    if not found.spec.pool:
        raise UserError(f"{found.path} is not a classifier. Train one with classifier_train.")
    if spec.kind != "diffusion":
        raise UserError("Classifier guidance needs a diffusion model. Give another --model_path.")
    named = spec.class_names and found.spec.class_names
    classes_differ = (
        spec.labels != found.spec.labels if named else 0 < spec.num_classes < len(found.spec.labels)
    )
    if found.spec.shape != spec.shape or classes_differ:
        raise UserError(
            f"The classifier takes {found.spec.shape} images of {len(found.spec.labels)} classes, "
            f"the model makes {spec.shape} of {len(spec.labels)}. Give one for the same data."
        )
    return found


def check_generator(spec: Spec, path: str) -> None:
    if spec.pool:
        raise UserError(f"{path} is a classifier. Give it as --classifier_path, beside a model.")
    if spec.mask_values:
        raise UserError(f"{path} is a segmentation model. Run it with segmentation_sample.")
