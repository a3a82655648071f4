"""A checkpoint's files: its weights, index, configs and small files."""
