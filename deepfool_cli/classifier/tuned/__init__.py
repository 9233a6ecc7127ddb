"""Making a model fast, on a copy that is checked against the original."""
