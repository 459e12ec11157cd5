"""Decides what each step computes and which requests hold memory. It never imports torch."""
