"""`check`: whether an engine will start with a command, and compute the right model."""
