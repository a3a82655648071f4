"""Where checkpoints and shards are kept: a folder, the Hub or a bucket."""
