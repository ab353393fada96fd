"""Check the launcher, the devices and the network between them."""

from _checkout import run

if __name__ == "__main__":
    run("doctor")
