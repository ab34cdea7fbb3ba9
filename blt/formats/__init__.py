"""Models on disk: our folders, and the layouts of Meta and transformers."""
