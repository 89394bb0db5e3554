"""Judge how learning is going, and act when it stalls. `monitor.py` is the entry."""
