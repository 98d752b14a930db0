"""The entry that CI calls: `handlerkit push`, with the same options."""

import sys

from handlerkit.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["push", *sys.argv[1:]]))
