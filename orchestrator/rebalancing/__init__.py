"""Which workers to add, remove or give another role. It decides, and the scaler acts."""
