"""The Byte Latent Transformer. Start reading at model.py."""
