"""How an engine reads a config, and repairing one that misdescribes its tensors."""
