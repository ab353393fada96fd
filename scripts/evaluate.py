"""Compare generated images with real ones."""

from _checkout import run

if __name__ == "__main__":
    run("evaluate")
