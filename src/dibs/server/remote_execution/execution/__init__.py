"""Runs the actions of builds as jobs: the Execution service of the Remote Execution API."""
