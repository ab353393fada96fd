"""Training methods: modules that turn a batch into per-sample losses, and their stages."""
