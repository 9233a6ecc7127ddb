"""Figures computed from rows, for the terminal, for scripts and as a page. No torch."""
