"""Whether faults are named rightly, and failing jobs end."""
