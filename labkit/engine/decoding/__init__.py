"""A transformers decoder on an engine: its cache of one length, its calls and `generate`."""
