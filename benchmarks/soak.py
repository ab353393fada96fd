"""Kills a two-rank run at random moments. It must end with the unbroken run's weights."""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import common
import torch

from cm.checkpoints import run_folder


def ranks_of(launcher: int) -> list[int]:
    """The Python processes below it."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == launcher:
                pid = int(stat.parent.name)
                is_rank = stat.with_name("cmdline").read_bytes().startswith(sys.executable.encode())
                found += [pid] if is_rank else ranks_of(pid)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, total, kinds, cut_saves = random.Random(args.seed), 10 * args.kills, Counter[str](), 0
    flags = {"num_channels": 16, "global_batch_size": 7, "microbatch": 3, "dropout": 0.1}
    flags |= {"total_training_steps": total, "save_interval": 1, "keep_checkpoints": 2}
    with TemporaryDirectory() as folder:
        whole, broken = Path(folder, "whole"), Path(folder, "broken")
        began = time.monotonic()
        common.run("image_train", ranks=2, out_dir=whole, **flags)
        step_seconds = (time.monotonic() - began) / total
        for kill in range(args.kills):
            line = common.command("image_train", ranks=2, out_dir=broken, **flags)
            job = subprocess.Popen(
                line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            assert job.stdout is not None
            said = []
            while not (said and said[-1].startswith("stage ")):
                said.append(job.stdout.readline())
                if not said[-1] or "damaged" in said[-1]:
                    sys.exit(f"start {kill} went wrong:\n{''.join(said)}")
            # Spread the kills over the whole run, so that they meet both stages.
            left = total - max(run_folder.steps(str(broken)), default=0)
            time.sleep(dice.uniform(0, 1.5 * step_seconds * left / (args.kills - kill + 3)))
            kind = dice.choice(["SIGKILL to both", "SIGKILL to one", "SIGKILL to one", "SIGTERM"])
            victims = ranks_of(job.pid)
            for pid in [dice.choice(victims)] if kind.endswith("one") else victims:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM if kind == "SIGTERM" else signal.SIGKILL)
            job.communicate(timeout=30)
            kinds[kind] += 1
            cut_saves += any(
                "state" not in roles for roles in run_folder.roles_by_step(str(broken)).values()
            )
            for file in broken.glob("*.pt"):
                torch.load(file, weights_only=True)
        reached = run_folder.steps(str(broken))[-1]
        common.run("image_train", ranks=2, out_dir=broken, **flags)
        for role in ("model", "ema_power0.05_", "ema_power0.1_"):
            a, b = (torch.load(run / run_folder.file_name(role, total)) for run in (whole, broken))
            if not all(torch.equal(a[key], b[key]) for key in a):
                sys.exit(f"{role} differs from the unbroken run's")
    common.report(
        result="bit-identical",
        steps=total,
        last_kill_at=reached,
        left_a_half_checkpoint=cut_saves,
        **kinds,
    )


if __name__ == "__main__":
    main()
