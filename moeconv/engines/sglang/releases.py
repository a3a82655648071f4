"""The releases of SGLang that moeconv knows, and how the older ones differ from the newest."""

from moeconv.engines.sglang.facts import SGLANG
from moeconv.engines.window import Difference, Window

RELEASES = (
    "0.5.21",
    "0.5.22",
    "0.5.23",
    "1.0.1",
)
DIFFERENCES: tuple[Difference, ...] = ()
WINDOW = Window(SGLANG, RELEASES, DIFFERENCES)
