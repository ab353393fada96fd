"""Reconstruct an average of any width from a run's checkpoints."""

from _checkout import run

if __name__ == "__main__":
    run("posthoc_ema")
