"""Checks and times a kernel against an oracle, its peers and the limits of the hardware."""
