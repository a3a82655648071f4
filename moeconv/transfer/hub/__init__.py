"""Shards as commits on a branch of the Hub."""
