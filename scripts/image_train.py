"""Train a generator; with no flags, a demo."""

from _checkout import run

if __name__ == "__main__":
    run("image_train")
