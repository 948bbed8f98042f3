"""Changing the types that a graph computes in, and finding what 16 bits cannot hold."""
