"""The `mk.*` calls, with their pictures attached."""
