"""Runs schemathesis on every route. The site's only worker is away, so nothing that it submits can run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = os.environ.get("DIBS_EXAMPLES", "300")
ENDLESS = "/(stop|restart|config|watch|granted|changes|follow|wait)$"
"""These end the server, or go on for as long as they are read."""
CONFIG = 'parameters = { "query.follow" = "false" }'
"""To follow the logs of a job that cannot run is endless too."""


@pytest.mark.soak
def test_no_request_gets_a_5xx_or_hangs(cold):
    cold.start("--cpu", "2", "--gpu-ids", "0").dibs("run", "true")
    cold.dibs("book", "add", "--at", "+1d", "--for", "1h")
    cold.dibs("server", "stop")
    cold.start("--no-worker", "--listen", "127.0.0.1:0")
    url, token = (
        cold.json("server", "status")["url"],
        cold.json("token", "create", "--role", "admin")["token"],
    )
    Path("schemathesis.toml").write_text(CONFIG)
    done = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{url}/v1/openapi.json", "--url", url),
            *("--tls-verify", cold.home / "site.crt", "--header", f"Authorization: Bearer {token}"),
            *("--checks", "not_a_server_error", "--phases", "fuzzing", "--mode", "all"),
            *("--max-examples", EXAMPLES, "--seed", "1", "--generation-database", "none"),
            *("--request-timeout", "30", "--exclude-path-regex", ENDLESS, "--suppress-health-check", "all"),
        ],
        env=os.environ | {"NO_PROXY": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout[-8000:] + done.stderr
