"""Policies choose actions: a compiled one for plain MLPs on the CPU, PyTorch for the rest."""
