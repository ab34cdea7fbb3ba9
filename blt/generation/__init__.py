"""The engine that generates for many requests at once. Start reading at engine.py."""
