"""What becomes of captured frames: values, pictures, videos and records."""
