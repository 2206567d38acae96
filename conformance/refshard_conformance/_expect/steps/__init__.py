"""What each op of a case means in the model. Every module here registers steps."""
