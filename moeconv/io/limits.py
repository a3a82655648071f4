"""What moeconv accepts of untrusted files.

Each is at least four times what the largest published model needs. That is Kimi-K3 in NVFP4:
990,000 tensors, 82,000 experts, 116 MB of index and 141 MB of headers. JSON with a non-ASCII
character or escape counts at four times its size. Its values are its commas and opening brackets.
"""

from moeconv.errors import Refusal

JSON_BYTES = 64 * 2**20  # a safetensors header or a manifest
JSON_VALUES = 2_000_000  # bounds what parsing can allocate
JSON_DEPTH = 32
CONFIG_BYTES = 24 * 2**20  # MIXED_PRECISION can give a line to every matrix
CONFIG_VALUES = 400_000
INDEX_BYTES = 512 * 2**20
HEADER_BYTES = 640 * 2**20  # of all the headers together
HEADER_VALUES = 32_000_000  # the same; a tensor takes about 8
TENSORS = 4_000_000
COMMON_TENSORS = 1_000_000  # those that are not converted
WEIGHT_FILES = 10_000
SMALL_FILES = 1000
NAME_LENGTH = 1024
AXES = 8
TENSOR_VALUES = 2**48  # of any tensor; an axis of length 0 counts as 1
LAYERS = 1024
EXPERTS = 16_384  # of one layer
ALL_EXPERTS = 400_000  # of all layers
WIDTH = 2**17  # a hidden or intermediate size, or an alignment
MATRIX_VALUES = 2**29  # of one expert's matrix; Grok-1's has 2**27.6
PADDED_MATRIX_VALUES = 2**31  # the same, padded, over all ranks
RANKS = 1024
RANK_LAYERS = 50_000  # ranks x layers: keeps the manifest within the limits on JSON
MANIFEST_RECORDS = 150_000  # its files, or its changes
SMALL_FILE_BYTES = 256 * 2**20


def require(count: int, limit: int, fact: str, remedy: str = "") -> None:
    """`fact` says what there are `count` of."""
    if count > limit:
        raise Refusal(f"{fact}; the limit is {limit:,}.", remedy, code="over_limit")
