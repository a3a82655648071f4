"""Running work in parallel, and reporting its progress."""
