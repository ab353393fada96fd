"""Train a super-resolution model."""

from _checkout import run

if __name__ == "__main__":
    run("super_res_train")
