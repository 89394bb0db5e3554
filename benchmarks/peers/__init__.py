"""Outpace beside five other libraries."""
