"""Keeps track of the KV cache. The keys and values themselves are in the decoder; here a page is only a number.

A KV page holds a fixed count of consecutive positions. A FULL page is for all the layers that attend to the whole
context. To go on computing after position N, a sequence needs every FULL page up to N, and its model's *resume data*
for N (resume.py):

- with sliding windows, the WINDOW pages that the window of N reaches;
- with recurrent layers, a snapshot of their STATE at N.

Resume data cannot be rebuilt without computing all that came before it. So it is also kept for earlier positions, at
which a later prompt may branch off.
"""
