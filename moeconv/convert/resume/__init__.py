"""Keeping what an earlier run finished, if the source still gives it."""
