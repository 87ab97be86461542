"""Requests in, events out: scheduling, KV pages and sampling."""
