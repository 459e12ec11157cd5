"""Tensor parallelism's plumbing: the workers that share one model, their processes and their collectives."""
