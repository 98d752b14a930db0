"""Messages to a prompt's ids, scores to a token, and tokens to text. It knows no scheduler."""
