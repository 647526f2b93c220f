"""Holds this tree to what its releases have promised. docs/internals/releases.md describes it."""
