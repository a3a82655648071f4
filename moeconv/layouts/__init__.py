"""Invertible moves of bytes. They know no model, no file and no kernel."""
