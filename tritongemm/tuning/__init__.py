"""Finding a config: a cost model ranks them, timing settles the best few, a store remembers."""
