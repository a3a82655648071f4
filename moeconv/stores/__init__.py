"""Where checkpoints and shards are kept: a folder, or the Hub."""
