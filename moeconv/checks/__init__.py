"""Verification. One file a method: checksums, bytes, reference and kernel."""
