"""The file store, jobs' inputs and outputs, and the cache of results."""
