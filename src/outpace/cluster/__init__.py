"""The `actors` plan on a Ray cluster. Only `connection` imports Ray."""
