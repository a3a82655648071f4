"""FlashInfer's cuTile MoE kernels. One file a format."""
