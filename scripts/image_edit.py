"""Inpaint, colourise, enlarge, denoise or blend pictures."""

from _checkout import run

if __name__ == "__main__":
    run("image_edit")
