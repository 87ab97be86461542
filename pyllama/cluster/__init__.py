"""Replicas of the server behind one address, on Ray Serve. `shares` and `marks` work without Ray."""
