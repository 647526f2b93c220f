"""Holds this tree to what its releases have promised. docs/compatibility.md describes it."""
