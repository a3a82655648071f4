"""The public functions, one file each. `load_rank` is in shards/load.py."""
