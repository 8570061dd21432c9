"""The names under which assign and the table of kinds still know head.py."""

from fvcli.learn.head import Head as Classifier
from fvcli.learn.head import read_head as read_classifier

__all__ = ["Classifier", "read_classifier"]
