"""Compares a model's predictions with those that another has left in a file, as llama-perplexity does."""
