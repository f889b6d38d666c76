"""Build the benchmarks' data sets from where they are published, each at a fixed version, and check their counts.

They go into the folder AUDIENCE_REG_DATA, or else benchmarks/corpora/. Those that are there already are only counted.
Each set's terms are shown before it is downloaded. A benchmark builds what it needs by itself, in the same way.
"""

import argparse
import sys

from _lib.corpora import store
from _lib.corpora.catalogue import DATA_SETS
from _lib.corpora.sources import SourceError


def build_and_check(name):
    path = store.ensure(name)
    difference = store.difference(name)
    if difference:
        raise SourceError(f"{difference}. Runs on it are not recorded. Move it away to have it built anew.")
    print(f"{path}: {store.in_words(store.count(path, DATA_SETS[name].counts))}", flush=True)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("names", nargs="*", help=f"some of {', '.join(DATA_SETS)}; by default all but fang-follows")
    options.add_argument("--terms", action="store_true", help="show the terms and sources, and download nothing")
    args = options.parse_args()
    unknown = [name for name in args.names if name not in DATA_SETS]
    if unknown:
        options.error(f"there is no data set {unknown[0]}. Choose from {', '.join(DATA_SETS)}")
    names = args.names or [name for name, data_set in DATA_SETS.items() if not data_set.on_request]
    if args.terms:
        print(*map(store.describe, names), sep="\n")
        return

    failed = []
    for name in names:
        try:
            build_and_check(name)
        except SourceError as error:
            print(error, file=sys.stderr, flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"Not ready: {', '.join(failed)}. The same command tries them again.")


if __name__ == "__main__":
    main()
