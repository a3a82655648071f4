"""FlashInfer's CUTLASS MoE kernels. One file a format."""
