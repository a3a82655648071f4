"""What planning knows of SGLang. It imports nothing of SGLang."""
