"""Finding a checkpoint's experts, and reading them."""
