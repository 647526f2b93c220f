"""Where the fake driver's programs and images are."""

from support import TESTS

FAKE = TESTS / "fake_driver"
IMAGES = TESTS / "job" / "interposer" / "images"
LINKED = FAKE / "linked.cpp"
