"""What the rest needs of the operating system: files, child processes and the machine's limits."""
