"""Drivers for the systems from which a site borrows machines. Each type of provider has one."""
