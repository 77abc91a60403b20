"""Real Bazel, with a site as its remote cache."""

import pytest

from tests.support.bazel import Bazel, processes
from tests.support.remote_execution import bazel_options


@pytest.mark.soak
def test_bazel_fills_the_cache_and_builds_from_it_after_a_restart(cold, tmp_path):
    cold.start("--no-worker", "--remote-execution", "localhost:0")
    bazel = Bazel(tmp_path)
    try:
        bazel.write_parts(3, source="large enough to be sent in pieces\n" * 100_000)
        bazel.use(cold, "--cache-only")
        first = bazel.run("build", "--spawn_strategy=local", "//parts:all_parts")
        assert processes(first)["local"] == 4 and "WARNING: Remote" not in first, first
        built = bazel.output("parts/all_parts.txt").read_bytes()
        bazel.run("clean")
        cold.dibs("server", "restart")
        assert processes(bazel.run("build", "//parts:all_parts"))["remote cache hit"] == 4
        assert bazel.output("parts/all_parts.txt").read_bytes() == built
        # The certificate names localhost, and not its address.
        bazel.run("clean")
        address = bazel_options(cold.dibs("bazelrc").stdout)["remote_executor"].replace(
            "localhost", "127.0.0.1"
        )
        by_address = "build", "//parts:p0", f"--remote_cache={address}", "--remote_retries=0"
        assert "General OpenSslEngine problem" in bazel.run(*by_address, status=None)
        renamed = bazel.run(*by_address, "--tls_authority_override=site.dibs.invalid")
        assert processes(renamed)["remote cache hit"] == 1
        bazel.run("clean")
        cold.dibs("token", "revoke", cold.json("token", "ls")[0]["id"])
        assert "run dibs bazelrc again" in bazel.run("build", "//parts:p0", "--remote_retries=0", status=None)
    finally:
        bazel.close()
