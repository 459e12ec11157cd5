"""One configurable decoder, and what each family of checkpoints needs of it."""
