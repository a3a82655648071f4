"""Copying shards from one store to another: what `push` and `pull` do."""
