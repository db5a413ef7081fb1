"""Searches launch configurations on the GPU at hand."""
