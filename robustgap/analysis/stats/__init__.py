"""The statistics. Nothing here draws figures or writes files."""
