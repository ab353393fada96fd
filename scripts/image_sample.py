"""Sample from a model."""

from _checkout import run

if __name__ == "__main__":
    run("image_sample")
