"""A trainer of several ranks: its process group, and its shards as a source of buckets."""
