"""Turns requests into tokens: schedule, run, commit."""
