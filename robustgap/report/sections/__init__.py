"""The report's parts. Each yields paragraphs, tables and figures, or raises `Unsupported`."""
