"""From a name or a card to a model with its preprocessing, and the tuned copy of that model."""
