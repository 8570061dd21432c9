"""Training on vectors, predicting, and evaluating on held-out items."""
