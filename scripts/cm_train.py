"""Train a consistency model, with consistency_models' defaults."""

from _checkout import run

if __name__ == "__main__":
    run("cm_train")
