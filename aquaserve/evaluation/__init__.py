"""Measures what the cache loses on a user's text: perplexity, KL divergence and recall."""
