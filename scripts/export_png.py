"""Turn an .npz of images into PNG files."""

from _checkout import run

if __name__ == "__main__":
    run("export_png")
