"""The typed settings, from which flags, variables and keywords derive. Nothing here is slow to import."""
