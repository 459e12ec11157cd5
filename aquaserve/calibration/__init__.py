"""Fits a model's AQUA-KV codec and measures what it loses."""
