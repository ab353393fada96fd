"""The commands that run a trained model: split over the ranks, and written in order."""
