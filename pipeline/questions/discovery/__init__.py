"""From files and folders to the splits of one data set."""

from pipeline.questions.discovery.search import find_data

__all__ = ["find_data"]
