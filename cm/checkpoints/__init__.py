"""Weights files and run folders: cm's own, OpenAI's and diffusers'."""
