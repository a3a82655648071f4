"""How an engine, left to itself, divides an expert's intermediate columns between TP ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    columns: int  # rank r is given the source's from r * columns, as far as there are any
    allocated: int  # a rank's size as its layer is built, if moeconv has a layout for the kernel
    refines: bool = False  # whether it repeats the scales over finer blocks, which `columns` fills
    scale_padding: int | None = None  # what its padding's scales hold, if not the format's `pad`
