"""`outpace tune`: search for settings."""
