"""The learning algorithms. Each is a folder, and `config/algorithms.py` is their registry.

In a folder, `__init__.py` declares the settings and defaults, `head.py` (if there is one) turns
the network's outputs into actions, and the file with the algorithm's name has the loss.
"""
