"""The entry point of `python -m dibs.worker.attendant HOME MODE`, the user agent of `dibs worker attach`.

Installed systemd units and cron scripts contain this module's name, so it must not change.
"""

import sys

from dibs.system import daemon
from dibs.worker.users.user_agent import serve

if __name__ == "__main__":
    sys.exit(daemon.run("attendant", serve))
