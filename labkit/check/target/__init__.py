"""Holding a model to its metric on all samples, and the search for what has to stay wider."""
