"""The compiled engine: kernels, the worker pool and node-bound memory."""
