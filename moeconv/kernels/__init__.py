"""The calls of the real kernels, one module per backend. A target names its own in `call`.

Importing this package loads torch. FlashInfer and DeepGEMM load only when a kernel runs.
"""
