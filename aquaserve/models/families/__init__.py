"""What each family of checkpoints needs of the one decoder."""
