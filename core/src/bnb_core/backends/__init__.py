"""What computes on each device."""
