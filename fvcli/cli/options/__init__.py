"""The options that several commands take, each declared once, and the objects that they describe."""
