"""moeconv's release. The build reads it here, and each manifest records it."""

__version__ = "0.3.0"
