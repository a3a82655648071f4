"""Fuzz one reader of untrusted input.

tests/checkpoint/judges.py says what must hold. An input that breaks it is saved as crash-<hash> in
the repository's root: fix the reader, and keep the input as a test. Further arguments go to
libFuzzer, so `scripts/fuzz header crash-<hash>` runs that one input again.
"""

import argparse
import inspect
import logging
import sys
import tempfile
from pathlib import Path

import atheris

from scripts.fuzzing.targets import TARGETS


def instrument(starts):
    """Not the whole package: Numba cannot compile an instrumented function."""
    starts = tuple(f"moeconv.{start}" for start in starts)
    for module in [module for name, module in sys.modules.items() if name.startswith(starts)]:
        classes = [each for each in vars(module).values() if inspect.isclass(each)]
        members = [each for owner in (module, *classes) for each in vars(owner).values()]
        for function in {getattr(each, "__func__", each) for each in filter(is_code, members)}:
            if function.__module__ == module.__name__:
                atheris.instrument_func(function)


def is_code(member):
    return inspect.isfunction(member) or isinstance(member, classmethod)


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/fuzz",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    options, further = parser.parse_known_args()
    seeds, judge, modules, mutate = TARGETS[options.target]
    logging.disable()
    # libFuzzer ends the process itself, so the folder cannot be cleaned up. It has a few MB.
    folder = Path(tempfile.mkdtemp(prefix="moeconv-fuzz-")).resolve()
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds(folder)):
        assert judge(folder, seed), "a seed must be valid, or the search starts nowhere"
        (corpus / str(number)).write_bytes(seed)
    instrument(modules)  # which the seeds have had imported
    inputs = [] if any(not word.startswith("-") for word in further) else [str(corpus)]
    flags = [f"-max_total_time={options.seconds}", "-max_len=8192", "-rss_limit_mb=1024"]
    arguments = [sys.argv[0], *flags, "-timeout=10", "-print_final_stats=1", *further, *inputs]
    atheris.Setup(arguments, lambda data: judge(folder, data), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
