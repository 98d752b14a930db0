"""Serves handler.py over HTTP. Run `python server.py --help`. handlerkit adds this file to the bundle."""

import importlib
import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (any Python may be asked to run this file)
        sys.exit("server.py needs Python 3.11 or later, but this is " + sys.version.split()[0] + ".")

    # The folder stays off the path until the handler loads, so that none of its files hides a module of the server's.
    folder = os.path.dirname(os.path.abspath(__file__))
    elsewhere = [each for each in sys.path if each != os.path.dirname(os.path.realpath(__file__))]
    sys.path[:] = [folder]
    importlib.import_module("common")
    sys.path[:] = elsewhere

    from common.server.boot.start import main

    main(folder)
