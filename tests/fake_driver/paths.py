"""Where the fake driver's programs and images are."""

from support import TESTS

IMAGES = TESTS / "job" / "standin" / "images"
LINKED = TESTS / "fake_driver" / "linked.cpp"
