"""Train a noisy classifier for guidance."""

from _checkout import run

if __name__ == "__main__":
    run("classifier_train")
