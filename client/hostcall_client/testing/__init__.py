"""What the pytest plugin does around each test."""
