"""What must hold in every run. The checks watch the cluster's hooks, and raise as soon as one fails."""
