"""One device: runs a step's plan on the model and the cache, and samples the next tokens."""
