"""The passes over the data that several commands share."""
