"""Works with other sites: lends them this site's capacity, and books theirs."""
