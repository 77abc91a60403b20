"""The web pages, and the code that serves them."""
