"""Make envs of any API, preprocess their observations, and step them."""
