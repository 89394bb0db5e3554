"""`outpace profile`: where the time goes in someone else's script."""
