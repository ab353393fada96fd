"""Networks. They know nothing of ranks, paths or noise levels."""
