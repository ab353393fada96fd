"""The one trainer: from flags to a job, and from a job to checkpoints."""
