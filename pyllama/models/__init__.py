"""Architectures as data, and the weight loader."""
