"""The only code that changes values. Each step has a name, and is measured and recorded."""
