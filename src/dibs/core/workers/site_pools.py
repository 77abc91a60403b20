"""Counts the resources that belong to the whole site and to no one worker, such as licences."""

from dibs.core.workers.capacity import Capacity
from dibs.model.resources import Amounts


class SitePools:
    """The pools of the setting `site_resources`. `Quotas` decides which lane may take what is left."""

    def __init__(self, sizes: Amounts) -> None:
        self.sizes: Capacity = dict(sizes)
        self.free: Capacity = dict(sizes)
        self.held_by_services: Capacity = dict.fromkeys(self.sizes, 0)

    def count(self, grant: Amounts, service: bool, step: int) -> None:
        """Takes a grant's part of the pools with a step of 1, or gives it back with -1."""
        for name, amount in grant:
            if name in self.free:
                self.free[name] -= step * amount
                self.held_by_services[name] += step * amount * service
