"""The cost model: how long a config should take, worked out with no GPU."""
