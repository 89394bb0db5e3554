"""The side of Outpace that touches envs: it builds them, steps them and fills arrays.

It needs only Python 3.7 and NumPy (OpenCV when present), so that it can run under a simulator's
own interpreter, and it never imports `outpace`. Nothing here is public.
"""
