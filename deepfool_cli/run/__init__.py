"""The pipeline from paths to rows, and the output folder."""
