"""The shared words: resources, specs, states, times, errors and messages."""
