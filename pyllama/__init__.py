"""A NUMA-aware CPU inference engine for very large GGUF mixture-of-experts models."""
