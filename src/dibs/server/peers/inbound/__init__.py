"""Serves the other sites that book capacity and run jobs here."""
