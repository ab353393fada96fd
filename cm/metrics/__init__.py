"""Feature networks, distances between sets of images, and overlap of masks."""
