"""Networks, encoders and the policies that run them."""
