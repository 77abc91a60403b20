"""Dealings with other sites: lending this one's room, and booking theirs."""
