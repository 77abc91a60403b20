"""Content-addressed file storage: each file is kept under its SHA-256 digest, in a folder or in S3."""
