"""Time hei_store beside its peers, in one run, and print Markdown tables."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from benchmarks.harness import SIZES, Bench

SUITES = [module.name for module in iter_modules([str(Path(__file__).parent / "suites")])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("vectors", type=Path, help="a folder of SET.npy and SET.json files")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--data", type=Path, help="a folder of labelled sets, for relevance")
    parser.add_argument("--scale", type=float, default=1, help="use this share of each set's rows")
    parser.add_argument("--plots", type=Path, help="write plots to this folder")
    parser.add_argument("--documents", type=Path, help="a folder of real documents, to index")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="rows, for scale")
    parser.add_argument("--site", type=Path, help="the HTML of python-scrapy-doc, for documents")
    parser.add_argument("--sets", nargs="+", default=(), help="only these sets, for search")
    options = parser.parse_args()
    for unknown in set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown!r}")
    os.environ["ANONYMIZED_TELEMETRY"] = "False"
    os.environ["LANCEDB_LOG"] = "error"  # or it spends time on a warning for every query
    for suite in options.suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="hei-bench-") as scratch:
            bench = Bench(
                options.vectors,
                options.data,
                Path(scratch),
                options.scale,
                options.plots,
                options.documents,
                options.sizes,
                options.site,
                options.sets,
            )
            for table in import_module(f"benchmarks.suites.{suite}").run(bench):
                print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
