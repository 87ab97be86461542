"""Speculation: a step checks drafts of a reply's next tokens, for little more than the memory traffic of one token.

A draft is kept only if the sampler chooses that very token, so the reply is the same with drafts or without.
"""
