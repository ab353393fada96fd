"""The command line. Nothing here imports torch until the flags have been found good."""
