"""Segment images, and score the masks."""

from _checkout import run

if __name__ == "__main__":
    run("segmentation_sample")
