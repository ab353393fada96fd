"""Teach a model one subject from a few pictures."""

from _checkout import run

if __name__ == "__main__":
    run("subject_train")
