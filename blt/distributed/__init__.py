"""Ranks: starting them, their collectives, and sharding a model over them."""
