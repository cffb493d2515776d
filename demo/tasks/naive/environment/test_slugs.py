import unittest

from slugs import slug


class Slugs(unittest.TestCase):
    def test_words(self) -> None:
        self.assertEqual(slug("Two Words"), "two-words")

    def test_punctuation(self) -> None:
        self.assertEqual(slug("Hello, world!"), "hello-world")
