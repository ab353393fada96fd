"""Train a segmentation model."""

from _checkout import run

if __name__ == "__main__":
    run("segmentation_train")
