"""Inputs: finding them, their labels, and their pixels."""
