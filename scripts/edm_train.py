"""Train a diffusion model, with consistency_models' defaults."""

from _checkout import run

if __name__ == "__main__":
    run("edm_train")
