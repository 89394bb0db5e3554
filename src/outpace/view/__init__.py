"""`outpace watch`: a server, in a process of its own, that reads runs' folders for a page."""
