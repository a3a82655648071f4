"""Runs the engine tests for scripts/test-engines, and locks the releases for scripts/lock.

A release is laid over the one environment, with the FlashInfer and compressed-tensors that it
pins. Everything else, torch too, is the same for all releases.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moeconv.engines.serving import ENGINES, RELEASES, releases_of

ROOT = Path(__file__).parents[1]
LOCK = ROOT / "requirements/releases.lock"
CACHE = Path(os.environ.get("MOECONV_TEST_RELEASES", ROOT / ".cache/releases")).resolve()
COMPANIONS = ("flashinfer-python", "compressed-tensors")
# One process for each: the stand-ins for the GPU differ, and cannot be taken back.
FOLDERS = ("in_vllm", "in_sglang", "in_sglang_sm90")
NOTHING_SELECTED = 5  # pytest's exit status


def pin_of(engine):
    return f"{engine.name}=={engine.release}"


def unpacked(pin):
    """A folder with only that package, less its large compiled libraries, which need a GPU."""
    folder = CACHE / pin.replace("==", "-")
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            made = Path(work, "package")
            install = "uv pip install --quiet --system-certs --no-cache --no-deps --no-build"
            where = ["--python", sys.executable, "--target", made]
            subprocess.run([sys.executable, "-m", *install.split(), *where, pin], check=True)
            for library in made.rglob("*.so"):
                if library.stat().st_size > 3 << 20:
                    library.unlink()
            made.rename(folder)
    return folder


def locked():
    """By an engine's pin, that pin and its companions'."""
    rows = (line.split() for line in LOCK.read_text().splitlines() if not line.startswith("#"))
    return {row[0]: row for row in rows}


def companions(pin):
    (engine,) = distributions(path=[str(unpacked(pin))])
    wanted = {canonicalize_name(r.name): r.specifier for r in map(Requirement, engine.requires)}
    return [f"{name}{wanted[name]}" for name in COMPANIONS]


def lock():
    """What a release pins never changes, so only a new one is fetched."""
    known = locked()
    rows = (known.get(pin) or [pin, *companions(pin)] for pin in map(pin_of, RELEASES))
    header = "# Written by scripts/lock: each release of an engine, and what is laid over with it."
    LOCK.write_text("\n".join([header, *map(" ".join, rows), ""]))


def pytest_run(title, default, overlay, arguments):
    """The options of subprocess.run. `default` is what runs if the arguments name no test."""
    own = CACHE / "caches" / title
    path = os.pathsep.join(map(str, [ROOT, *map(unpacked, overlay)]))
    return {
        "args": [sys.executable, "-m", "pytest", "-o", f"testpaths={default}", *arguments],
        "cwd": ROOT,
        "env": os.environ
        | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        | dict.fromkeys(("XDG_CACHE_HOME", "FLASHINFER_WORKSPACE_BASE"), str(own)),
    }


def chosen_runs(arguments):
    first, rest = "".join(arguments[:1]), arguments[1:]
    if first == "window":
        pins = [*map(pin_of, RELEASES)]
    elif first == "oldest":
        pins = [pin_of(releases_of(name)[0]) for name in ENGINES]
    elif first.partition("=")[0] in ENGINES:
        pins = [first]
    else:
        return {name: pytest_run(name, f"tests/engines/{name}", (), arguments) for name in FOLDERS}
    overlays, runs = locked(), {}
    for pin in pins:
        if pin not in overlays:
            sys.exit(f"{pin} is not in {LOCK.name}, which has {', '.join(overlays)}.")
        sample = f"tests/engines/in_{pin.partition('=')[0]}/test_release.py"
        runs[pin] = pytest_run(pin.replace("==", "-"), sample, overlays[pin], rest)
    return runs


def test(*arguments):
    """Runs go side by side, and each one's output is shown when it ends."""
    runs = chosen_runs(arguments)
    if len(runs) == 1:
        return subprocess.run(**runs.popitem()[1]).returncode

    def run(title):
        done = subprocess.run(**runs[title], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        print(f"\n{title}\n{done.stdout.decode(errors='replace')}", end="", flush=True)
        return done.returncode

    # Each takes about 2 GB.
    with ThreadPoolExecutor(min(max(os.cpu_count(), len(FOLDERS)), 8)) as pool:
        statuses = dict(zip(runs, pool.map(run, runs), strict=True))
    failed = [title for title, status in statuses.items() if status not in (0, NOTHING_SELECTED)]
    if failed:
        return f"Failed: {', '.join(failed)}."
    return min(statuses.values())


if __name__ == "__main__":
    sys.exit({"lock": lock, "test": test}[sys.argv[1]](*sys.argv[2:]))
