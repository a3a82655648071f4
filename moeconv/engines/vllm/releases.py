"""The releases of vLLM that moeconv knows, and how the older ones differ from the newest."""

from moeconv.engines.vllm.facts import VLLM
from moeconv.engines.window import Difference, Window

RELEASES = (
    "0.26.0",
    "0.27.0",
    "0.27.1",
    "0.28.0",
    "0.29.0",
    "0.30.0",
    "0.31.0",
    "0.32.0",
    "0.33.0",
    "0.34.0",
    "0.35.0",
    "0.36.0",
)
DIFFERENCES: tuple[Difference, ...] = ()
WINDOW = Window(VLLM, RELEASES, DIFFERENCES)
