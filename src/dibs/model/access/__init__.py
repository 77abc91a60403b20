"""Roles, and the tokens that prove them."""
