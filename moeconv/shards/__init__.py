"""Outputs: the manifest, and how their files are written and read."""
