"""Passes over logits and tokens. After a step has emptied the caches, each NumPy call costs tens of microseconds."""

from libc.stdint cimport int32_t, int64_t

import numpy as np

cdef extern from "scans.h" namespace "pl::scans":
    cdef struct Recurrence:
        int64_t end, length
    bint c_all_finite "pl::scans::all_finite"[T](const T* values, int64_t size)
    void rank[T](const T* values, int64_t size, int64_t* best, int64_t count)
    Recurrence c_find_ending "pl::scans::find_ending"(const int32_t* text, int64_t size, int64_t longest)


def all_finite(const float[::1] values):
    return c_all_finite[float](&values[0], values.shape[0])


def ranked(values, int64_t count):
    cdef const float[::1] singles
    cdef const double[::1] doubles
    count = min(count, len(values))
    indices = np.empty(count, np.int64)
    cdef int64_t[::1] best = indices
    if count and values.itemsize == sizeof(float):
        singles = values
        rank[float](&singles[0], singles.shape[0], &best[0], count)
    elif count:
        doubles = values
        rank[double](&doubles[0], doubles.shape[0], &best[0], count)
    return indices


def find_ending(const int32_t[::1] text, int64_t longest):
    cdef Recurrence found = c_find_ending(&text[0], text.shape[0], longest)
    return found.end, found.length
