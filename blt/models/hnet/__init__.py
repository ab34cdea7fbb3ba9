"""H-Net, which learns its own patches. Start reading at model.py."""
