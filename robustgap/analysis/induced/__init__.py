"""The report on a study of induced distributions."""
