"""FlashInfer's TRT-LLM MoE kernels. One file a format."""
