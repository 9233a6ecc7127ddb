"""Loading a model: from a name, a card or a checkpoint to a `Classifier`."""
