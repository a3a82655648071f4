"""The command line. Commands only parse and print; the library does the work."""

from moeconv.cli.commands import app, main

__all__ = ["app", "main"]
