"""Find, decode and encode image files."""
