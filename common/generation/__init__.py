"""The steps behind `generate`, `chat` and `text_chat`. All of it is private."""
