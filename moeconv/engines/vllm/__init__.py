"""What planning knows of vLLM. It imports nothing of vLLM."""
