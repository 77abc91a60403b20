"""The settings of a site and of a worker, and how they are read from flags and `config.toml`."""
