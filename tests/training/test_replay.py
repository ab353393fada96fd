"""What a CUDA graph and the compiler need of a step, shown on a CPU by counting."""

import csv
import itertools
import threading
from pathlib import Path

import pytest
import torch

import cm
from cm.generation.background import consumed_in_thread
from cm.generation.over_ranks import Arriving, map_over_ranks
from cm.methods import ect
from cm.networks import graphs
from cm.training import replay
from cm.training.learner import Learner
from examples.own_objective import Uncertainty
from tests import support, tape
from tests.support import METHODS, TINY, copy_step, difference, train
from tests.tape import Tape

DIT = {"network": "dit", "depth": 1, "width": 16}
CASES = {
    **METHODS,
    "dit": DIT,
    "dit-flow": DIT | {"training_mode": "flow", "precision": "bf16"},
    "fp16": {"precision": "fp16", "max_grad_norm": 0.1, "weight_decay": 0.1},
    "radam": {"training_mode": "edm", "optimizer": "radam", "total_training_steps": 12},
    "microbatches": {"microbatch": 4, "use_checkpoint": True},
}
ONE_STAGE = {"total_training_steps": 9, "log_interval": 1, "dropout": 0.1}


@pytest.fixture(autouse=True)
def gpu_branches(monkeypatch):
    tape.as_on_a_gpu(monkeypatch)


def flags_of(case):
    pretrains = CASES[case].get("training_mode", "ect") in (
        "ect",
        "cmt",
        "scm",
        "consistency_distillation",
    )
    short = {"pretrain_steps": 1} if pretrains else {}
    short |= {"scale_mode": "fixed"} if case == "progdist" else {}
    return ONE_STAGE | short | CASES[case]


def losses(run):
    return [
        row["loss"] for row in csv.DictReader(Path(run, "progress.csv").read_text().splitlines())
    ]


@pytest.mark.parametrize("case", support.slow_except(CASES, "ecd", "ddpm", "dit-flow", "fp16"))
def test_replays_give_the_eager_run_bit_for_bit(case, monkeypatch):
    flags = flags_of(case) | {"graphs": True}
    out = train(out_dir="replayed", deterministic=True, **flags).out
    assert "replayed as a CUDA graph" in out
    assert "without CUDA graphs" not in out
    monkeypatch.setattr(Learner, "_record", lambda self, turn: replay.run(turn.parts))
    train(out_dir="eager", **flags)
    for file in Path("eager").glob(f"*{flags['total_training_steps']:06d}.pt"):
        if not file.name.startswith("opt"):
            assert difference(file, f"replayed/{file.name}") == 0, file.name
    assert losses("replayed") == losses("eager")


@pytest.mark.parametrize("case", support.slow_except([*METHODS, "dit"], "scd", "ct"))
def test_no_operators_arguments_differ_between_steps(case, monkeypatch):
    outlines, run = [], replay.run

    def taped(parts):
        with Tape() as step:
            run(parts)
        outlines.append((parts, step.outline()))

    monkeypatch.setattr(replay, "run", taped)
    flags = flags_of(case)
    if flags.get("training_mode") == "dmd":  # enough for five updates of the generator
        flags = flags | {"total_training_steps": 14}
    train(**flags)
    for phase, _ in outlines[-3:]:  # each phase has its own parts, and its own recording
        updates = [outline for parts, outline in outlines if parts is phase]
        early, late = updates[-4], updates[-1]
        assert len(late) > 200
        assert early == late


@pytest.mark.slow
def test_a_replayed_run_resumes_exactly_and_on_two_ranks():
    flags = {"graphs": True, "save_interval": 6, "total_training_steps": 9, "pretrain_steps": 2}
    train(out_dir="whole", **flags)
    train(out_dir=copy_step("whole", 6, "resumed"), **flags)
    assert difference("whole/model000009.pt", "resumed/model000009.pt") == 0
    flags |= {"global_batch_size": 5, "microbatch": 2}
    lines = [
        ("image_train", TINY | flags | {"out_dir": on, "graphs": on}) for on in ("True", "False")
    ]
    setup = "import pytest, tests.tape; tests.tape.as_on_a_gpu(pytest.MonkeyPatch())"
    assert support.launch_each(lines, 2, setup).out.count("replayed as") == 2
    assert difference("True/model000009.pt", "False/model000009.pt") == 0


@pytest.mark.parametrize("fault", ["recording failed", "differs from an eager one"])
def test_a_failed_recording_or_check_falls_back_with_the_state_untouched(fault, monkeypatch):
    class Broken(tape.TapeRecorder):
        def record(self, work):
            work()
            raise RuntimeError("operation not permitted when stream is capturing")

    def baked(self, step):  # as a Python number would be
        return {name: torch.ones(()) * value for name, value in self.schedule(self.now).items()}

    flags = {"pretrain_steps": 0, "total_training_steps": 4, "log_interval": 1, "ect_end_ratio": 64}
    if fault == "recording failed":
        monkeypatch.setattr(graphs, "Recorder", Broken)
    else:
        schedule = ect.Consistency.schedule
        monkeypatch.setattr(
            ect.Consistency,
            "schedule",
            lambda self, step: schedule(self, setattr(self, "now", step) or step),
        )
        monkeypatch.setattr(ect.Consistency, "numbers", baked)
    train(out_dir="eager", **flags)
    assert fault in train(out_dir="fallen", graphs=True, **flags).out
    assert difference("eager/model000004.pt", "fallen/model000004.pt") == 0
    assert losses("eager") == losses("fallen")


def test_what_cannot_be_recorded_says_so(capsys):
    cm.train(objective=Uncertainty, graphs=True, **TINY)
    assert "not one of cm's own" in capsys.readouterr().out
    assert "--low_memory" in train(graphs=True, low_memory=True).out


def test_the_samplers_call_is_replayed_and_a_short_batch_padded(trained):
    run = trained(training_mode="edm", label_dropout=0.1)
    flags = {"steps": 4, "guidance_scale": 2, "batch_size": 3}
    eager, model, calls = cm.sample(cm.load(run), 7, **flags), cm.load(run, graphs=True), []
    model.net.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(cm.sample(model, 7, **flags), eager, atol=0.02, rtol=0)
    assert len(calls) == 4  # of 12: two eager ones, the check and the recording


# The discriminator hooks into the critic, which cannot be traced. --compile takes only the blocks.
TRACEABLE = [case for case in (*METHODS, "dit") if case != "dmd-gan"]


@pytest.mark.parametrize("case", support.slow_except(TRACEABLE, "ecd"))
def test_every_objective_compiles_whole_and_once(case, monkeypatch):
    counts, begin = [], Learner.__init__

    def backend(graph, inputs):
        counts[-1] += 1
        return graph

    def compiled(learner, plan, stage, objective, *rest):
        begin(learner, plan, stage, objective, *rest)
        counts.append(0)
        if stage is plan.stages[-1] or stage.name == "midtrain":
            objective.compile(backend=backend, fullgraph=True, dynamic=False)

    torch._dynamo.reset()
    monkeypatch.setattr(Learner, "__init__", compiled)
    train(**flags_of(case) | {"dropout": 0.0, "channel_mult": 1})
    phases = 2 if flags_of(case).get("training_mode") == "dmd" else 1
    assert counts[-1] == max(counts) == phases


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_branches_that_save_launches_change_only_the_rounding(precision, monkeypatch):
    flags = METHODS["cd"] | {"precision": precision, "save_interval": 1, "ema_rate": "0.5"}
    train(out_dir="few", **flags)
    monkeypatch.setattr("cm.networks.runtime.is_launch_bound", lambda device: False)
    train(out_dir="many", **flags)
    for name in ("model", "target_model", "ema_0.5_"):
        a, b, early = (
            support.tensors(f"{run}.pt")
            for run in (f"few/{name}000006", f"many/{name}000006", "many/model000001")
        )
        assert sum((a[k] - b[k]).abs().sum() for k in a) < 0.1 * sum(
            (a[k] - early[k]).abs().sum() for k in a
        )


def test_writing_overlaps_the_work_and_its_fault_ends_it():
    made = threading.Event()

    def items():
        yield from range(5)
        made.set()

    assert consumed_in_thread(items(), lambda arrived: made.wait(60) and sum(arrived)) == 10
    with pytest.raises(ZeroDivisionError):
        consumed_in_thread(itertools.count(), lambda arrived: 1 / next(arrived))


def test_a_round_is_launched_before_the_last_is_awaited():
    events = []

    def work(ids):
        events.append(f"launch {ids.start}")
        return Arriving(lambda: events.append(f"wait {ids.start}") or ids.start)

    assert list(map_over_ranks(3, 1, work)) == [0, 1, 2]
    assert events == ["launch 0", "launch 1", "wait 0", "launch 2", "wait 1", "wait 2"]
