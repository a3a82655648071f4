"""Sources: their files and headers, and where a model's experts lie in them."""
