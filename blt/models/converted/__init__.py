"""A byte model around a token model, which starts at that teacher's score. Start reading at model.py."""
