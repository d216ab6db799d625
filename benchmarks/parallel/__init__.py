"""What dividing a worker among ranks costs."""
