"""In the ranks: the flags, data and measurements that the examples share."""
