"""Local files as documents.

Text, JSON and CSV go through the standard library, because `datasets` rewrites line ends, dates and
cells such as 007 on the way.
"""
