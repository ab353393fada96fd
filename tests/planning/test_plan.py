"""The plan of a run, from flags and facts alone."""

import ast
import dataclasses

import pytest

from cm.data.options import Data
from cm.diffusion.options import Spec
from cm.errors import UserError
from cm.flags import Size
from cm.methods.table import METHODS
from cm.networks.table import NETWORKS
from cm.planning import precedence, train_plan
from cm.planning.facts import DataFacts, Facts, Resumed, TrainCommand
from cm.planning.options import GROUPS
from cm.planning.settings import CONFIG, Settings
from cm.planning.usage import Usage
from tests.support import ROOT

PLAIN = TrainCommand("image_train")
ECT, DMD = {"training_mode": "ect"}, {"training_mode": "dmd"}
TRAITS = {"image_size": Size(32, 32), "channels": 3, "num_classes": 0}
LATENT = TRAITS | {
    "image_size": Size(256, 256),
    "vae": "v",
    "latent_channels": 4,
    "latent_factor": 8,
}


def facts(traits=TRAITS, count=1000, defaults=(), **known):
    return Facts(data=DataFacts(count, traits, "data", dict(defaults), Usage((Data,))), **known)


def plan(known=None, command=PLAIN, **flags):
    return train_plan.plan(Settings.typed(GROUPS, flags), command, known or facts())


def resumed(earlier, **known):
    stage = earlier.stages[0].name
    record = {"flags": dict(earlier.config), "family": earlier.family, "command": "image_train"}
    record |= {"data": "data", "stage": stage, "stage_start": 0}
    return facts(resumed=Resumed("run", 1, record), base=earlier.spec, **known)


def test_a_new_run_does_not_become_stable_diffusion_by_naming_a_base():
    assert plan(base_model="elsewhere").spec == plan().spec


def test_each_layer_beats_those_below_it():
    def dropout(typed=(), config=(), command=(), data=(), **known):
        settings = Settings.typed(GROUPS, dict(typed)).then_given(CONFIG, dict(config))
        script = TrainCommand("image_train", defaults=dict(command))
        settled = precedence.settle(settings, script, facts(defaults=data, **known))
        return settled["dropout"], settled.origin("dropout")

    layers = {}
    assert dropout() == (0, "default")
    for value, (name, origin) in enumerate(
        [
            ("data", "data"),
            ("command", "command"),
            ("base", "base model"),
            ("config", "config file"),
            ("typed", "command line"),
        ],
        1,
    ):
        layers[name] = Spec(dropout=value / 10) if name == "base" else {"dropout": value / 10}
        assert dropout(**layers) == (value / 10, origin)


def test_a_preset_beats_its_family_and_both_beat_the_sizing():
    typed = Settings.typed(GROUPS, {"preset": "cd_imagenet64_l2"})
    settled = precedence.settle(typed, PLAIN, facts())
    origins = [settled.origin(name) for name in ("lr", "optimizer", "seed")]
    assert origins == ["preset", "family", "default"]
    assert precedence.settle(Settings.typed(GROUPS, {}), PLAIN, facts()).origin("lr") == "sizing"


def test_the_three_exceptions():
    few_step = facts(base=Spec(**TRAITS, kind="consistency"))
    family = TrainCommand("edm_train", family="edm_train")
    assert plan(few_step, init_from="m", distill=False).config["training_mode"] == "ect"
    assert plan(few_step, family, init_from="m").config["training_mode"] == "edm"
    assert plan(preset="fashion-mnist", lr_anneal_steps=70).total == 70
    assert plan(facts(ranks=4), batch_size=3).run.global_batch_size == 12


def test_the_plan_is_frozen_and_the_same_on_any_number_of_ranks():
    one, eight = plan(), plan(facts(ranks=8))
    assert (one.spec, one.run, one.optimization) == (eight.spec, eight.run, eight.optimization)
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.run.seed = 1
    with pytest.raises(TypeError):
        one.config["seed"] = 1


def test_a_resumed_run_keeps_its_flags_on_other_hardware_and_says_what_changes():
    first = plan(lr=0.5)
    again = plan(resumed(first, on_gpu=True), seed=3)
    assert (again.spec, again.optimization, again.total) == (
        first.spec,
        first.optimization,
        first.total,
    )
    assert again.notices == ("--seed changes from 0 to 3 for the rest of the run.",)
    with pytest.raises(UserError, match="--network dit contradicts"):
        plan(resumed(first), network="dit")


def stages(found):
    return [(stage.name, stage.steps) for stage in found.stages]


@pytest.mark.parametrize(
    "known, flags, mode",
    [
        (facts(), {}, "transport"),
        (facts(TRAITS | {"channels": 1, "num_classes": 10}), {}, "transport"),
        (facts(base=Spec(**TRAITS, kind="consistency")), {"init_from": "m"}, "transport"),
        (facts(), {"gan_weight": 0.1}, "dmd"),
        (facts(lacks_encoders=True), {}, "dmd"),
        (facts(TRAITS | {"image_size": Size(8, 8)}), {}, "dmd"),
        (facts(TRAITS | {"vector_size": 2}), {}, "dmd"),
        (facts(LATENT), {"vae": "v"}, "dmd"),
    ],
)
def test_the_default_method(known, flags, mode):
    assert plan(known, **flags).config["training_mode"] == mode


@pytest.mark.parametrize(
    "batch, rows, size", [(30, 15, 15), (32, 16, 8), (256, 128, 16), (2, 1, 1)]
)
def test_transport_makes_equal_groups_of_half_the_batch(batch, rows, size):
    found = plan(global_batch_size=batch)
    assert (found.batch(found.stages[-1]), found.group_size(found.stages[-1])) == (rows, size)


def test_only_transport_takes_over_the_noise_levels_of_transport():
    made = dataclasses.replace(plan().spec, kind="consistency", loss_encoders=("resnet",))
    assert plan(facts(base=made), init_from="m").spec.sigma_max == made.sigma_max == 2
    assert plan(facts(base=made), init_from="m", training_mode="edm").spec.sigma_max == 80


def test_dmd_adds_matching_to_the_steps_that_ect_would_make():
    default, ect = (plan(preset="fashion-mnist", **mode) for mode in ({}, ECT))
    assert stages(ect) == [("pretrain", 1875), ("ect", 1250)]
    assert stages(default) == [*stages(ect), ("dmd", 500)]
    assert default.optimization == ect.optimization
    assert stages(plan(total_training_steps=580, **DMD)) == [
        ("pretrain", 300),
        ("ect", 200),
        ("dmd", 80),
    ]
    assert stages(plan(resumed(ect))) == stages(ect)
    assert stages(plan(resumed(default), total_training_steps=4000))[-1] == ("dmd", 875)


def test_matching_has_less_guidance_unless_a_scale_is_given():
    classes = {"traits": TRAITS | {"num_classes": 10}}
    default, given = plan(facts(**classes), **DMD), plan(facts(**classes), guidance_scale=2)
    assert (default.config["guidance_scale"], default.config["matching_guidance"]) == (1.4, 1.1)
    assert plan(resumed(default, **classes)).config["matching_guidance"] == 1.1
    assert "matching_guidance" not in given.config | plan(resumed(given, **classes)).config


def test_the_critic_is_coupled_to_a_teacher_that_learns_and_less_so_in_a_long_run():
    def coupling(*known, **flags):
        return plan(*known, **flags | DMD).config.get("critic_coupling")

    assert coupling(total_training_steps=580) == coupling(preset="fashion-mnist") == 0.01
    assert coupling(total_training_steps=36_250) == pytest.approx(0.001)
    assert (
        coupling(resumed(plan(total_training_steps=580, **DMD)), total_training_steps=36_250)
        == 0.01
    )
    assert coupling(tune_teacher=False) is None


def test_matching_starts_a_second_step_low_unless_it_is_told_otherwise():
    assert plan(preset="fashion-mnist").spec.sigma_mid == plan(**DMD).spec.sigma_mid == 0.3
    assert plan(preset="fashion-mnist", **ECT).spec.sigma_mid == 2.5
    assert plan(sigma_mid=2).spec.sigma_mid == 2
    assert plan(resumed(plan(sigma_mid=2))).spec.sigma_mid == 2
    assert plan(resumed(plan(**DMD))).spec.sigma_mid == 0.3


@pytest.mark.parametrize("of_teacher, of_student", [({}, 1.5), ({"sigma_mid": 2}, 2)])
def test_the_teacher_of_a_dmd_run_does_not_pass_on_the_level_of_matching(of_teacher, of_student):
    spec = plan(**of_teacher | DMD).spec
    taught = facts(base=spec, teacher=spec)
    assert plan(taught, teacher_model_path="teacher", **ECT).spec.sigma_mid == of_student


@pytest.mark.parametrize(
    "known, flags",
    [
        (facts(), {"distill": False}),
        (facts(), {"pretrain_steps": 0}),
        (facts(), {"total_training_steps": 99}),
        (facts(TRAITS | {"cond_channels": 3}), {}),
    ],
)
def test_where_the_default_stays_with_ect(known, flags):
    assert plan(known, **flags).config == plan(known, **flags | ECT).config


def test_schedules_follow_the_runs_length_unless_they_are_given():
    def chosen(mode, steps, **flags):
        config = plan(training_mode=mode, total_training_steps=steps, **flags).config
        return config["end_scales"], config.get("start_ema")

    assert chosen("consistency_training", 800_000) == (150, 0.9)
    assert chosen("consistency_training", 3280) == (29, 0.01)
    assert chosen("consistency_training", 3280, end_scales=150, start_ema=0.9) == (150, 0.9)
    assert [chosen("ict", steps)[0] for steps in (3280, 50_000, 400_000)] == [80, 320, 1280]
    assert chosen("ict", 3280, end_scales=640)[0] == 640


def test_only_what_format_1_cannot_say_is_format_2():
    assert plan(**ECT).format_version == plan(network="adm", depth=3, **ECT).format_version == 1
    assert "network" not in plan(**ECT).config
    dmd = plan(training_mode="dmd")
    assert (plan(**ECT).format_version, dmd.format_version, dmd.spec.format_version) == (1, 2, 1)
    for newer in (plan(network="dit"), plan(training_mode="flow"), plan(facts(LATENT), vae="v")):
        assert newer.format_version == newer.spec.format_version == 2
        assert Spec.from_json(newer.spec.to_json()) == newer.spec


@pytest.mark.parametrize(
    "count, width, batch, steps", [(2000, 384, 64, 7250), (1_281_167, 768, 128, 46_400)]
)
def test_latents_on_a_gpu_get_a_dit(count, width, batch, steps):
    found = plan(facts(LATENT, count, on_gpu=True), vae="v")
    spec = found.spec
    assert (spec.network, spec.depth, spec.width, spec.patch_size) == ("dit", 12, width, 2)
    assert (found.run.global_batch_size, found.total, found.run.microbatch) == (
        batch,
        steps,
        "auto",
    )
    assert plan(facts(LATENT, on_gpu=True), vae="v", num_channels=64).spec.network == "adm"


def test_a_familys_u_net_sizes_leave_a_dit_alone():
    spec = plan(command=TrainCommand("edm_train", family="edm_train"), network="dit").spec
    assert spec.patch_size == 4


def test_no_file_outside_the_tables_tests_a_methods_or_a_networks_name():
    # Some are also the names of samplers, kinds of model, preconditioners, grids or file layouts.
    names = {*METHODS, *NETWORKS}
    elsewhere = {
        "diffusion/plans.py": {"ddpm", "progdist", "meanflow", "lcm"},
        "planning/sample_plan.py": {"meanflow", "lcm"},
        "methods/table.py": {"meanflow"},
        "diffusion/options.py": {"flow"},
        "checkpoints/formats/dit.py": {"flow"},
        "checkpoints/stored.py": {"progdist", "meanflow"},
        "methods/cd.py": {"progdist"},
        "diffusion/samplers.py": {"ddpm", "lcm"},
        "commands/segment.py": {"ddpm"},
        "commands/convert.py": {"progdist", "diffusers"},
        "sharing/cm_pipeline.py": {"progdist", "flow"},
    }
    found = set()
    for path in (ROOT / "cm").rglob("*.py"):
        file = path.relative_to(ROOT / "cm").as_posix()
        tests = (
            n
            for n in ast.walk(ast.parse(path.read_text()))
            if isinstance(n, ast.Compare | ast.MatchValue)
        )
        for node in (inner for test in tests for inner in ast.walk(test)):
            if isinstance(node, ast.Constant) and node.value in names - elsewhere.get(file, set()):
                found.add(f"{file}:{node.lineno} {node.value}")
    assert not found


def test_the_loss_scales_growth_is_kept_where_auto_may_be_fp16():
    assert plan(facts(on_gpu=True), fp16_scale_growth=0.01).config["fp16_scale_growth"] == 0.01
    assert "fp16_scale_growth" not in plan(fp16_scale_growth=0.01).config
