"""The HTTP application: listening, authentication, streams and what all routes share."""
