"""What the model providers' integrations share."""
