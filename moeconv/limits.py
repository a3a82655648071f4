"""What moeconv accepts of files from strangers. docs/checkpoints.md states these."""

JSON_BYTES = 64 * 2**20  # a safetensors header, an index, a config or a manifest
JSON_VALUES = 4_000_000  # bounds what parsing can allocate
JSON_DEPTH = 64
HEADER_BYTES = 128 * 2**20  # of all the headers together
TENSORS = 600_000  # Kimi-K2 in NVFP4 has 280,000
WEIGHT_FILES = 10_000
NAME_LENGTH = 1024
AXES = 8
LAYERS = 1024
EXPERTS = 16_384
WIDTH = 2**17  # a hidden or intermediate size, or an alignment
MATRIX_VALUES = 2**29  # of one expert's matrix; Grok-1's has 2**27.6
PADDED_MATRIX_VALUES = 2**31  # the same, padded, over all ranks
RANKS = 1024
RANK_LAYERS = 100_000  # ranks x layers: keeps the manifest under JSON_BYTES
SMALL_FILE_BYTES = 256 * 2**20
