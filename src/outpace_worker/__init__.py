"""The part of Outpace that makes envs, steps them, and writes their results into arrays.

It needs only Python 3.7 and NumPy (and uses OpenCV if present), so that it can run under a
simulator's own interpreter. It never imports `outpace`. Nothing here is public.
"""
