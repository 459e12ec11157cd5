"""Finds a model's files, and reads its configs and weights."""
