"""From a call on real tensors to launches: the cache, the compiler and the runners."""
