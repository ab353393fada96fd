"""Export a model for OpenAI's programs or diffusers."""

from _checkout import run

if __name__ == "__main__":
    run("convert")
