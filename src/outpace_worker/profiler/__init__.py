"""The probe that `outpace profile` puts into every Python process of someone else's script.

It is loaded before the script, so it imports little, and only the standard library: a script
must still be able to set OMP_NUM_THREADS before NumPy starts. It records, and judges nothing.
"""
