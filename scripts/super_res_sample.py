"""Enlarge a picture, a folder or an .npz."""

from _checkout import run

if __name__ == "__main__":
    run("super_res_sample")
