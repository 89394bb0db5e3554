"""Workers behind the vector env interfaces of Gymnasium and of Stable-Baselines3."""
