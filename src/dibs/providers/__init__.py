"""Speaks to the systems that lend machines. Each type of provider has a driver."""
