"""Measures what the cache loses: perplexity, KL divergence and recall on a user's text, and answers to tasks."""
