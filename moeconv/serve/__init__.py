"""What runs inside an engine, and reading shards into torch tensors."""
