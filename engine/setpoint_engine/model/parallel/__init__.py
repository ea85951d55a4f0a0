"""Tensor parallelism: a model as a group of shards, one for each rank."""
