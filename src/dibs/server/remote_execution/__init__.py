"""Serves the Remote Execution API, through which Bazel and other build tools use a site."""
