"""Rows from a teacher model: messages that it writes, and labels for the user's messages."""
