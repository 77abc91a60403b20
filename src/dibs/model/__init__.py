"""The types that every part of dibs shares: resources, specs, states, times, errors and messages."""
