"""Files and bytes: safetensors headers, JSON, hashing, and the limits on untrusted input."""
