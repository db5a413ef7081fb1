"""Reads the files that the index imports, and writes its export."""
