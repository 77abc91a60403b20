"""Runs a site's selector: `python -m dibs.server.selecting NAME`. Released servers use this path."""

import sys

from dibs.server.selectors.plugin import serve

if __name__ == "__main__":
    serve(sys.argv[1])
