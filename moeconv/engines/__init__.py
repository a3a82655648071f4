"""vLLM and SGLang: what they need of an output, and the plugins that load it."""
