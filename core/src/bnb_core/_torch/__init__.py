"""Every use of torch's private API, or of its version."""
