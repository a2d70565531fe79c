"""Formats results as terminal text, HTML, Markdown and CSV."""
