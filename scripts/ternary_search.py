"""Find the best middle step for multistep sampling."""

from _checkout import run

if __name__ == "__main__":
    run("ternary_search")
