"""The arithmetic behind the layers, written for speed."""
