"""The public format of an output folder: results.csv and run.json."""
