"""Changes to the values of weights. Each has a name, and is measured and recorded."""
