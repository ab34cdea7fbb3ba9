"""The layers of a stack, which differ in how they move information between positions."""
