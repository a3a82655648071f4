"""Fill the cache: python -m tests.producers [NAME ...]"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from .cache import Order, fill
from .recipes import RECIPES
from .toolchains import TOOLCHAINS

parser = argparse.ArgumentParser(prog="python -m tests.producers")
parser.add_argument("names", nargs="*", metavar="NAME", help="default: every checkpoint")
names = parser.parse_args().names or list(RECIPES)
if unknown := [name for name in names if name not in RECIPES]:
    parser.error(f"no recipe for {', '.join(unknown)}; there are {', '.join(RECIPES)}")

orders = [Order(name) for name in names]
with ThreadPoolExecutor(2) as pool:
    list(pool.map(lambda toolchain: fill(toolchain, orders), TOOLCHAINS))
for order in orders:
    print(order.folder / order.name)
