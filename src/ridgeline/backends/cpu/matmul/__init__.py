"""The matrix core. Ops call `core.project`, and attention multiplies with the same `tiles`."""
