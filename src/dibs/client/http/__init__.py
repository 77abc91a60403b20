"""Builds and sends the API's requests, and finds or starts the server that answers them."""
