"""The statistics. Nothing here draws or writes."""
