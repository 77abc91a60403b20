"""The agent on one machine, and the keepers that own its running attempts."""
