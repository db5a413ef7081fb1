"""Runs code that was written for a GPU on a CPU."""
