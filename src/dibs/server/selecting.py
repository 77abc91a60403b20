"""`python -m dibs.server.selecting NAME` runs a site's selector. Servers of every version start it so."""

import sys

from dibs.server.engine.selector import serve

if __name__ == "__main__":
    serve(sys.argv[1])
