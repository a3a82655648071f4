"""What every engine's loader does. All of it runs inside a server."""
